"""timm's form of a network under `torch.compile`, as a peer for a training step."""

from collections.abc import Callable

from jaxdnn._bench import wall_clock

MODELS = dict(
    resnet50="resnet50",
    mobilenetv2="mobilenetv2_100",
    efficientnet="efficientnet_b0",
    regnet="regnety_016",
    densenet="densenet121",
    convnext="convnext_tiny",
)


def timer(network: str, batch: int) -> Callable[[], float]:
    """Compiles the step, and returns what measures its seconds."""
    import timm
    import torch

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(MODELS[network]).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9, 0.9, fused=True)
    compiled = torch.compile(model)
    images = torch.randn(batch, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    images = images.contiguous(memory_format=torch.channels_last)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(images).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    step()
    torch.cuda.empty_cache()
    return lambda: wall_clock.seconds(step, lambda _: torch.cuda.synchronize())


def seconds(network: str, batch: int) -> float:
    return timer(network, batch)()
