"""An actor-critic whose policy is a small network, trained by Adam and scored exactly."""

import equinox as eqx
import jax
import optax

import tts_jax as tts


def main() -> tts.Result:
    mdp = tts.catalog.garnet(states=6, actions=3)
    # With no `features`, the critic is tabular and the network sees a one-hot state.
    network = eqx.nn.MLP(6, 3, 8, depth=1, activation=jax.nn.tanh, key=jax.random.key(0))
    problem = tts.AverageRewardMDP(mdp, policy=network)
    sgd = tts.TwoTimeScaleSGD(
        problem,
        alpha=optax.cosine_decay_schedule(1e-3, decay_steps=50_000),
        beta=0.02,
        warmup=1000,
        optimizer=optax.adam(1.0),  # alpha is the learning rate
    )
    result = tts.run(sgd, steps=50_000, seeds=64, metrics="gap")
    gap = result.mean("gap").to_numpy()
    print(f"best average reward {problem.optimal_value:.3f}; gap {gap[0]:.3f} -> {gap[-1]:.4f}")
    return result


if __name__ == "__main__":
    main()
