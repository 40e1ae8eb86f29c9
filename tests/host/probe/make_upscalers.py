"""Write seeded upscalers into a WebUI data folder, each with its result on the whole of odd.npy, in levels.

Run by the WebUI's own Python, with no FastNorm: make_upscalers.py DATA_DIR
"""

import sys
from pathlib import Path

import numpy as np
import spandrel
import torch
from spandrel.architectures import DAT, ESRGAN, SPAN, Compact, SwinIR

data = Path(sys.argv[1])
x = torch.from_numpy(np.load(data / "odd.npy") / 255).float().permute(2, 0, 1).flip(0)[None]  # hosts give BGR
is_new = hasattr(ESRGAN, "ESRGAN")  # spandrel 0.4 names each class after its architecture
RRDBNet, SRVGGNet = (ESRGAN.ESRGAN, Compact.Compact) if is_new else (ESRGAN.RRDBNet, Compact.SRVGGNetCompact)


@torch.no_grad()
def write(path, model, slope=None):
    """Kaiming's weights keep far pixels in play. The last layer is scaled so that few results are clipped."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    for layer in layers if slope else ():
        torch.nn.init.kaiming_normal_(layer.weight, a=slope)
    y = model.eval()(x[..., :32, :32])
    gain = min(0.12 / y.std(), 1)
    layers[-1].weight *= gain
    layers[-1].bias *= gain
    layers[-1].bias += 0.5 - model(x[..., :32, :32]).mean()
    file = data / f"models/{path}.pth"
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False)  # A1111 refuses newer torches' zips
    whole = spandrel.ModelLoader().load_from_file(file).eval()(x)
    np.save(data / file.stem, 255 * whole[0].flip(0).permute(1, 2, 0).numpy())


torch.manual_seed(0)
write("ESRGAN/esrgan", RRDBNet(num_blocks=2), 0.5)
write("ESRGAN/real-esrgan-2x", RRDBNet(in_nc=12, num_blocks=1, shuffle_factor=2), 0.5)
write("RealESRGAN/RealESRGAN_x4plus", RRDBNet(num_blocks=1), 0.5)
write("ESRGAN/compact", SRVGGNet(num_feat=32, num_conv=8), 0.6)
write("ESRGAN/span", SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16))
write("ESRGAN/dat", DAT.DAT(embed_dim=32, depth=[2], num_heads=[2], upscale=2))
swinir = SwinIR.SwinIR(embed_dim=16, depths=[2], num_heads=[2], window_size=8, upscale=2, upsampler="pixelshuffle")
write("ESRGAN/swinir" if is_new else "SwinIR/swinir", swinir)  # Neo has one folder for all
