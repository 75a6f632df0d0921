"""`python -m tts_jax` is `tts-jax`."""

from tts_jax.cli import main

if __name__ == "__main__":
    main(prog_name="tts-jax")
