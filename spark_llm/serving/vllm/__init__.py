"""All that we know of vLLM: its versions, command line, presets, memory needs, request fields and failures.

These are mostly pure functions, which the driver, the workers and the supervisor all call.
"""
