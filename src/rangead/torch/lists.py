"""Models that take a list with a tensor for each input, as object detectors do."""

from contextlib import ExitStack

from torch import Tensor, nn

from rangead.models.batch import Batch, find_array
from rangead.torch.model import trial


def takes_list(model: nn.Module, batch: Batch) -> bool:
    """Whether two and three items make as many rows for the first layer, and as many results."""
    given: list[Tensor | None] = []
    with ExitStack() as hooks, trial():
        for layer in model.modules():
            if layer._parameters and not layer._modules:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: given.append(find_array(args))))
        for count in (2, 3):
            given.clear()
            try:
                args, kwargs = batch[[0] * count].call
                output = model(*args, **kwargs)
                results = output if isinstance(output, list) and len(output) == count else find_array([output])
                if given[0] is None or not len(given[0]) == len(results) == count:
                    return False
            except Exception:  # which is how most models answer a list
                return False
    return True
