"""Register FastNorm with the WebUI, which runs every file in an extension's scripts folder."""

try:
    from lib_patch.webui import extension
    from lib_patch.webui.upscaling import extras

    extension.register()
    FastNormScript = extension.FastNormScript  # the host finds the classes here
    SeamlessScript = extras.checkbox()
except Exception as error:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    print(f"FastNorm: it cannot run in this WebUI, and has changed nothing ({reason}).")
