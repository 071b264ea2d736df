"""A script that knows nothing of mindspeed_ops: MODEL OUTPUT. On several ranks it shards the model with FSDP2."""

import os
import sys

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def train(folder, output, ranks):
    arguments = transformers.TrainingArguments(
        output,
        max_steps=3,
        per_device_train_batch_size=4 // ranks,
        learning_rate=0.01,
        bf16=ranks == 1,
        use_cpu=True,
        ddp_backend="gloo" if ranks > 1 else None,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if ranks > 1:
        mesh, policy = init_device_mesh("cpu", (ranks,)), MixedPrecisionPolicy(torch.bfloat16)
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        # Or accelerate would wrap it in DDP. Its own FSDP does not run on CPUs.
        model._is_accelerate_prepared = True
    rows = torch.arange(4 * 24).view(4, 24) % 13
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    trainer.save_state()


if __name__ == "__main__":
    train(*sys.argv[1:], int(os.environ["WORLD_SIZE"]))
    torch.distributed.destroy_process_group()
