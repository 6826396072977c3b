"""Merging a convolution with the batch norm, residual sum and ReLU that follow it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def is_convolutional(model: nn.Module) -> bool:
    return any(type(layer) is nn.BatchNorm2d for layer in model.modules())


def fuse(model: nn.Module, dtype: torch.dtype, on_cpu: bool) -> nn.Module:
    """Returns the fused model, or raises if it cannot be traced. A traced one changes in place."""
    traced = model if isinstance(model, fx.GraphModule) else fx.symbolic_trace(model)
    for node in list(traced.graph.nodes):
        if _is(node, nn.Identity):
            _bypass(node, node.args[0])
    for number, node in enumerate([n for n in traced.graph.nodes if _is(n, nn.Conv2d)]):
        conv = _layer(node)
        if (after := _only_user(node)) and _is(after, nn.BatchNorm2d):
            conv = fuse_conv_bn_eval(conv, _layer(after))
            _bypass(after, node)
        if on_cpu and conv.padding_mode == "zeros" and isinstance(conv.padding, tuple):
            conv = OneDnnConv(conv, dtype, relu=_absorb_sum_and_relu(node))
        node.target = f"fused_conv_{number}"
        traced.add_submodule(node.target, conv)
    for node in traced.graph.nodes:
        if _is(node, OneDnnConv) and len(node.args) == 2:
            _layer(node).in_place = _is_last_use(node.args[1], node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval()


def _absorb_sum_and_relu(node: fx.Node) -> bool:
    """Passes the other term of a sum to `node`. Returns whether a ReLU follows."""
    after = _only_user(node)
    following = after and _only_user(after)
    if after and following and after.target is operator.add and _is(following, nn.ReLU):
        others = [term for term in after.args if term is not node]
        if len(others) == 1 and isinstance(others[0], fx.Node):
            after.prepend(node)  # The other term may be computed later than the convolution was.
            node.args = (node.args[0], others[0])
            _bypass(after, node)
    if (after := _only_user(node)) and _is(after, nn.ReLU):
        _bypass(after, node)
        return True
    return False


def _is_last_use(residual: fx.Node, by: fx.Node) -> bool:
    """Returns whether nothing reads `residual`, or a view of it, after `by`."""
    readers = [user for user in residual.users if user is not by]
    return (
        _is(residual, OneDnnConv)
        and by.args[0] is not residual
        and all(_is(reader, OneDnnConv) and reader < by for reader in readers)
    )


class OneDnnConv(nn.Module):
    """This layer calls the operators that torch.compile would emit, without a minute's wait."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype, relu: bool) -> None:
        super().__init__()
        self.dtype, self.activation = dtype, "relu" if relu else "none"
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight = conv.weight.detach().to(dtype)
        self.bias = None if conv.bias is None else conv.bias.detach().to(dtype)
        self.in_place = False

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        operators = torch.ops.mkldnn
        # Even a cast that does nothing gives up the interpreter lock, and many cores queue for it.
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        if not (weight := self.weight).is_mkldnn:
            self.weight = weight = operators._reorder_convolution_weight(
                weight, *self.geometry, x.shape
            )
        common = (weight, self.bias, *self.geometry)
        if residual is None:
            return operators._convolution_pointwise.default(x, *common, self.activation, [], "")
        adding: tuple[Any, ...] = (*common, "add", 1.0, self.activation, [], "")
        if self.in_place:
            return operators._convolution_pointwise_.binary(residual, x, *adding)
        return operators._convolution_pointwise.binary(x, residual.to(self.dtype), *adding)


def _layer(node: fx.Node) -> Any:
    assert node.graph.owning_module is not None
    return node.graph.owning_module.get_submodule(str(node.target))


def _is(node: fx.Node, kind: type[nn.Module]) -> bool:
    return node.op == "call_module" and type(_layer(node)) is kind


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _bypass(node: fx.Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
