"""The class of a causal language model, whose `generate` and `generate_batch` run on our caches."""

from typing import Any

from torch import Tensor

from fusedformer.generation.workspace import SpareWorkspace
from fusedformer.huggingface import compat
from fusedformer.huggingface.decoder import Probe, why_not_replayed
from fusedformer.huggingface.generate import Generation, Request, read_request
from fusedformer.huggingface.models import FusedModel
from fusedformer.huggingface.names import NAMES
from fusedformer.kernels.runtime.backend import can_sync, kernel_settings, note_path


class ProbedWorkspace(SpareWorkspace):
    probe: Probe | None = None

    def release(self) -> None:
        super().release()
        self.probe = None


class FusedCausal(FusedModel):
    OVERRIDES = (compat.STOCK_LOOP, "init_continuous_batching")
    SETTINGS = (*FusedModel.SETTINGS, "workspace")
    workspace: ProbedWorkspace | None = None

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        layout = super().layout_of(module)
        return layout if layout and layout.task == "causal" and hasattr(module, compat.STOCK_LOOP) else None

    def keep_graphs(self) -> None:
        self.workspace = ProbedWorkspace()

    def release_graphs(self) -> None:
        if self.workspace is not None:
            self.workspace.release()

    def why_eager(self) -> str | None:
        if self.workspace is None:
            return None
        return self.workspace.failure or self._why_stock_loop()

    def _why_stock_loop(self) -> str:
        workspace: Any = self.workspace
        if name := compat.replaced_loop_method(self, self.stock):
            return f"it has its own {name}"
        probe, settings = workspace.probe, kernel_settings(next(self.parameters()).device.type)
        if probe is None or not probe.holds(self, settings):
            probe = workspace.probe = Probe.of(self, settings, why_not_replayed(self))
        return probe.obstacle

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        arguments = generation_config, continuous_batching_config, workload_hints
        if compat.attention_of(self.config) not in NAMES:  # The user has chosen another attention since `fuse`.
            return self.stock.init_continuous_batching(self, *arguments)
        from fusedformer.huggingface.batching import start_manager  # Only its users depend on what that imports.

        return start_manager(self, self.workspace is not None, *arguments)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """The loop of greedy search and sampling. `generate` reads this signature, so it is the stock one."""
        request = Request(input_ids, logits_processor, stopping_criteria, generation_config, streamer, model_kwargs)
        if (workspace := self.workspace) is not None and can_sync(input_ids):
            reason = "it keeps in step with other GPUs" if synced_gpus else self._why_stock_loop()
            probe, prompts = workspace.probe, reason or read_request(self, request, workspace.probe)
            note_path("generate", prompts if isinstance(prompts, str) else "")
            if probe is not None and not isinstance(prompts, str):
                with workspace.borrow() as borrowed:
                    return Generation(self, probe, request, prompts).run(borrowed)
        return getattr(self.stock, compat.STOCK_LOOP)(self, *request[:4], synced_gpus, streamer, **model_kwargs)
