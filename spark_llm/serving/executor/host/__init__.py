"""The machine that an executor runs on: its GPUs, environment, installed vLLM, model files and run folder."""
