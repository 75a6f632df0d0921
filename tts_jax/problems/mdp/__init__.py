"""Finite MDPs, and the two actor-critics that run on them.

outcomes         the form that arguments are read into
model            `FiniteMDP`: lists of outcomes
draws            the tables that a step draws them from
arrays, tables   its arguments: dense or sparse arrays, and Gymnasium's tables
planning         optimal values, on the host
dynamics         the values and occupancies of a policy, in JAX, by one of the next three
elimination      for few states, or a graph with narrow cuts
sweeps           for a chain that mixes fast
systems          LU and GMRES, for any other
actor_critic     the softmax actor, which the next two share
network          an Equinox module as its policy
average_reward   `AverageRewardMDP`
regularized      `RegularizedMDP`
"""
