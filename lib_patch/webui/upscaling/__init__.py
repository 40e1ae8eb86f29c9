"""Run the WebUI's upscalers without tiles and without seams, and say truly how each picture was upscaled."""
