"""PyTriton, which is Triton with the model in a Python process, over HTTP or gRPC."""

from typing import Any

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

from benchmarks.peers.graph import OPTIONS, score


def infer(events: Any) -> dict[str, Any]:
    return {"probability": score(events)[:, None]}


if __name__ == "__main__":
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=OPTIONS["port"],
        allow_grpc="grpc_port" in OPTIONS,
        grpc_address="127.0.0.1",
        grpc_port=OPTIONS.get("grpc_port"),
        allow_metrics=False,
    )
    batcher = DynamicBatcher()  # joins the requests that are waiting
    if OPTIONS["batch"] > 1:
        batcher = DynamicBatcher(1000, preferred_batch_size=[OPTIONS["batch"]])  # microseconds
    with Triton(config=config) as triton:
        triton.bind(
            model_name="model",
            infer_func=[batch(infer)] * OPTIONS["workers"],
            inputs=[Tensor(name="events", dtype=np.float32, shape=(30,))],
            outputs=[Tensor(name="probability", dtype=np.float32, shape=(1,))],
            config=ModelConfig(max_batch_size=100_000, batcher=batcher),
        )
        triton.serve()
