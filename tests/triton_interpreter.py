"""Remove two overheads of Triton's interpreter that have no effect on a kernel's results."""

import dataclasses

from triton.runtime import interpreter


def remove_interpreter_overheads():
    # The interpreter computes an overflow check for each integer operation, and then ignores it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It also patches `triton.language` for each call of a device function. Once for each module in
    # a launch is enough.
    patch_language, launch_kernel = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        return patch_language(function)

    def reset_and_launch(*args, **kwargs):
        patched_modules.clear()
        return launch_kernel(*args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = reset_and_launch
