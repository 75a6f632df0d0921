"""One file per problem: the oracles first, the exact answers after."""
