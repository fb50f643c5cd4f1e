"""Training jobs under the real trainers: `python train_with_trainers.py FOLDER`, once for each rank.

Each job is run whole, and again with a stop and a resume. The rank writes the ids that it saw in each epoch.
"""

import json
import os
import sys
import warnings
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import imgparquet as ip

FOLDER, RANK, WORLD_SIZE = (
    Path(sys.argv[1]),
    int(os.environ.get("RANK", 0)),
    int(os.environ.get("WORLD_SIZE", 1)),
)
EPOCHS, STEPS = 3, 10
STRATEGY = "ddp" if WORLD_SIZE > 1 else "auto"
seen = defaultdict(list)


def new_loader(**options):
    if options.get("num_workers"):
        options |= {"multiprocessing_context": "fork", "timeout": 90}
    options = {"shuffle": True, "crop": ip.RandomCrop(8, padding=1), "normalize": (0.5, 0.5)} | options
    return ip.torch.loader(ip.open_dataset(FOLDER / "ds"), batch_size=10 // WORLD_SIZE, seed=5, **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)
        self.epoch = lambda: 0

    def forward(self, id, image):
        assert image.shape[1:] == (1, 8, 8) and image.is_floating_point()
        seen[self.epoch()] += id.tolist()
        return {"loss": self.layer(image.flatten(1)).square().mean()}


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.model, self.options = Model(), options
        self.model.epoch = lambda: self.current_epoch

    def train_dataloader(self):
        return new_loader(**self.options)

    def predict_dataloader(self):
        return new_loader(shuffle=False)

    def training_step(self, batch, index):
        return self.model(**batch)["loss"]

    def validation_step(self, batch, index):
        seen[self.current_epoch] += batch["id"].tolist()

    def predict_step(self, batch, index):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning_trainer(**options):
    defaults = {"max_epochs": EPOCHS, "enable_checkpointing": False, "limit_val_batches": 0}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", devices=WORLD_SIZE, strategy=STRATEGY, **quiet, **defaults | options
    )


def lightning_job(name, stop=None, trainer=None, **options):
    """Stop after a number of steps, or at the end of the first "epoch"."""
    trainer, checkpoint = trainer or {}, None
    if stop:
        when = {"every_n_epochs": 1} if stop == "epoch" else {"every_n_train_steps": stop}
        until = {"max_epochs": 1} if stop == "epoch" else {"max_steps": stop}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / name, "last", **when)
        lightning_trainer(**trainer | until, callbacks=[saver], enable_checkpointing=True).fit(
            Module(**options)
        )
        checkpoint = FOLDER / name / "last.ckpt"
    lightning_trainer(**trainer).fit(Module(**options), ckpt_path=checkpoint)


def lightning_validation(name):
    training = new_loader()
    module = Module()
    module.model.epoch = lambda: "training"
    trainer = lightning_trainer(limit_val_batches=1.0, num_sanity_val_steps=0)
    trainer.fit(module, training, new_loader(shuffle=False))
    del seen["training"]


def lightning_prediction(name):
    for given in (None, new_loader(shuffle=False)):
        seen[len(seen)] = [row for batch in lightning_trainer().predict(Module(), given) for row in batch]


def fabric_job(name, stop):
    fabric, state = lightning.Fabric(accelerator="cpu", strategy=STRATEGY, devices=WORLD_SIZE), None
    fabric.launch()
    for first, last in ((0, stop), (stop, EPOCHS * STEPS)):
        loader, step = new_loader(state=state), first
        wrapped = fabric.setup_dataloaders(loader)
        while step < last:
            for batch in wrapped:
                seen[step // STEPS] += batch["id"].tolist()
                if (step := step + 1) == last:
                    break
        state = loader.state_dict()


def accelerate_job(name, stops=(), skips=False, **options):
    for first, last in pairwise((0, *stops, None)):
        accelerator, own = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), Model()
        model, optimizer, loader = accelerator.prepare(
            own, torch.optim.SGD(own.parameters(), 0.01), new_loader(**options)
        )
        if first:
            accelerator.load_state(FOLDER / name)
        step = first
        own.epoch = lambda: step // STEPS  # noqa: B023
        while step < (last or EPOCHS * STEPS):
            skipped = step % len(loader) if skips else 0  # as in Accelerate's examples
            for batch in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    assert accelerator.sync_gradients or step % STEPS < STEPS - 1
                if (step := step + 1) == last:
                    assert loader.state_dict()["consumed"] == (
                        [[WORLD_SIZE, step % STEPS * 10 // WORLD_SIZE]] if step % STEPS else []
                    )
                    accelerator.save_state(FOLDER / name)
                    accelerator.wait_for_everyone()
                    break


def trainer_job(name, stop=None, prepares=True, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(new_loader(**options)) if prepares else new_loader(**options)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == stop

    for is_resumed in (False, True) if stop else (False,):
        arguments = transformers.TrainingArguments(
            str(FOLDER / name),
            num_train_epochs=EPOCHS,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(model := Model(), arguments, callbacks=[Stop()])
        model.epoch = lambda: trainer.state.global_step // STEPS  # noqa: B023
        trainer.train(resume_from_checkpoint=is_resumed)
        trainer.accelerator.wait_for_everyone()


JOBS = {
    "lightning": (lightning_job, {}),
    "lightning-reloading": (lightning_job, {"trainer": {"reload_dataloaders_every_n_epochs": 1}}),
    "lightning-step-7": (lightning_job, {"stop": 7, "num_workers": 2, "persistent_workers": True}),
    "lightning-step-10": (lightning_job, {"stop": 10}),
    "lightning-step-13": (lightning_job, {"stop": 13}),
    "lightning-epoch": (lightning_job, {"stop": "epoch"}),
    "lightning-reloading-step-13": (
        lightning_job,
        {"stop": 13, "trainer": {"reload_dataloaders_every_n_epochs": 1}},
    ),
    "lightning-endless": (
        lightning_job,
        {"stop": 13, "trainer": {"max_steps": EPOCHS * STEPS}, "epochs": None},
    ),
    "lightning-validation": (lightning_validation, {}),
    "lightning-prediction": (lightning_prediction, {}),
    "fabric-step-13": (fabric_job, {"stop": 13}),
    "accelerate": (accelerate_job, {}),
    "accelerate-step-13": (accelerate_job, {"stops": [13]}),
    "accelerate-step-10": (accelerate_job, {"stops": [10]}),
    "accelerate-skipping": (accelerate_job, {"stops": [13, 15, 19, 20], "skips": True, "num_workers": 2}),
    "trainer": (trainer_job, {}),
    "trainer-step-13": (trainer_job, {"stop": 13, "num_workers": 2}),
    "trainer-step-10": (trainer_job, {"stop": 10}),
    "trainer-unprepared-step-13": (trainer_job, {"stop": 13, "prepares": False}),
}

warnings.simplefilter("error", ip.errors.ImgParquetWarning)
results = {}
for name, (job, options) in JOBS.items():
    job(name, **options)
    results[name] = list(seen.values())
    seen.clear()
(FOLDER / f"rank-{RANK}.json").write_text(json.dumps(results))
if WORLD_SIZE > 1:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
