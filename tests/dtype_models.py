"""Small models whose code depends on dtypes or on autocast. Each result is an output of its own."""

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        results = self.results(x, self.first(x))
        outputs = {"loss": sum(r.float().tanh().mean() for r in results.values())}
        for name, result in results.items():
            outputs[name] = result.detach().double().mean()
            # Shows the dtype that the graph gave it: each one rounds a third differently.
            outputs[f"{name}_third"] = result.new_full((), 1 / 3).double()
        return outputs


def normalized(h):
    dtype = h.dtype
    h = h.to(torch.float32)
    return (h * h.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(dtype)


class Following(Base):
    """Takes dtypes and their limits from other tensors, and never branches on them."""

    def results(self, x, h):
        hidden = torch.arange(4) > 2
        p = h.softmax(-1)
        rows = torch.arange(x.shape[0])
        limits = torch.finfo(p.dtype)
        assigned, filled = h.clone(), h.clone()
        assigned[rows, rows % 4] = 0.25
        assigned[x > 1] = 0.5
        filled.masked_fill_(hidden, torch.finfo(h.dtype).min / 2)
        with torch.no_grad():
            target = h.float()
        return {
            "masked": h.masked_fill(hidden, torch.finfo(h.dtype).min),
            "masked_in_place": filled,
            "bias": torch.full((4,), limits.min, dtype=p.dtype),
            "scaled": hidden.to(p.dtype) * limits.max,
            "chosen": torch.where(hidden, torch.tensor(-limits.max, dtype=p.dtype), p),
            "clamped": (p * 0).clamp(min=limits.eps, max=1 - limits.eps),
            "tiny": (p * 0 + limits.tiny).float().log(),
            "scattered": torch.zeros(x.shape[0], 4, dtype=h.dtype).index_add(0, rows, h),
            "scattered_p": torch.zeros_like(x, dtype=p.dtype).index_add(0, rows, p),
            "cast": x.to(h.dtype),
            "cast_with_device": x.to(device=p.device, dtype=p.dtype),
            "cast_to_tensor": x.to(h),
            "typed": x.type(h.dtype),
            "softmax": x.softmax(-1, dtype=torch.float32).to(h.dtype),
            "normalized": normalized(h),
            "normalized_p": normalized(p),
            "new": h.new_tensor([0.1, 0.2]),
            "moved": h.cpu().to(x.device),
            "assigned": assigned,
            "target": target,
            "after_a_cast": self.second(h) + h,
        }


class Branching(Base):
    def results(self, x, h):
        clamped = h * 30_000
        if clamped.dtype == torch.float16:
            bound = torch.finfo(clamped.dtype).max - 60_000
            clamped = clamped.clamp(min=-bound, max=bound)
        return {
            "clamped": clamped,
            "identical": doubled_if_bfloat16(h),
            "looked_up": h * {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}[h.dtype],
            "lowest": h.clamp(max=max(torch.finfo(h.dtype).min, -1e6)),
            "asked": x.to(torch.get_autocast_dtype("cpu"))
            if torch.is_autocast_enabled("cpu")
            else x,
        }


class Conditional(Base):
    def results(self, x, h):
        def masked(a):
            return a.masked_fill(a > 0, torch.finfo(a.dtype).min)

        if not torch.compiler.is_exporting():
            # In eager mode torch.cond compiles, which takes seconds.
            return {"masked": masked(h)}
        return {"masked": torch.cond(x.sum() > -99, masked, lambda a: -a, (h,))}


def doubled_if_bfloat16(h):
    return h * 2 if h.dtype is torch.bfloat16 else h


def regions(device):
    """A model whose autocast regions name `device`. Their dtypes are those that CUDA would take."""

    class Regions(Base):
        @torch.autocast(device, dtype=torch.bfloat16)
        def decorated(self, x):
            return x @ self.second.weight.t()

        @torch.autocast(device, enabled=False)
        def decorated_off(self, x):
            return self.second(x)

        def results(self, x, h):
            # CUDA's default is float16, where the CPU's is bfloat16.
            is_outermost_on_cpu = device == "cpu" and not torch.is_autocast_enabled("cpu")
            with torch.autocast(device, dtype=torch.float16 if is_outermost_on_cpu else None):
                default = self.second(x)
                with torch.autocast(device, enabled=False):
                    off = self.second(x)
            with torch.autocast(device, dtype=torch.bfloat16):
                named = x @ self.second.weight.t()
            return {
                "default": default,
                "off": off,
                "named": named,
                "decorated": self.decorated(x),
                "decorated_off": self.decorated_off(x),
                "outside": h,
            }

    return Regions()
