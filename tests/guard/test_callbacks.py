import json
import math

import lightning
import pytest
import torch
import transformers
from logs.log_forms import judge, read
from manual import blocks

import stabsearch as ss


def as_in_the_manual(trainer, **names):
    (example,) = (block for block in blocks("guard.md", "python") if trainer in block)
    names |= {"ss": ss, "transformers": transformers, "lightning": lightning}
    exec(example, names)
    return names["trainer"]


def hugging_face(folder, *, half=False, **arguments):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config).to(torch.half if half else torch.float)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 4))]
    defaults = {"max_steps": 4, "optim": "adamw_torch", "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(str(folder), **defaults | arguments)
    return as_in_the_manual("transformers.Trainer", model=model, args=arguments, data=data)


@pytest.fixture
def trial_file(tmp_path, monkeypatch):
    monkeypatch.setenv("STABSEARCH_TRIAL_FILE", str(tmp_path / "trial"))
    return tmp_path / "trial"


def test_trainer_logs_the_broken_step_and_does_not_save_it(tmp_path):
    trainer = hugging_face(tmp_path, half=True, save_steps=1)
    with pytest.raises(ss.TrainingBroke, match="step 1: transformer"):
        trainer.train()
    assert [record["step"] for record in trainer.state.log_history] == [1]
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="a Trainer resumes only on torch 2.6")
def test_trainers_own_losses_are_seen_and_the_state_is_resumed(tmp_path, trial_file):
    options = {"gradient_accumulation_steps": 2, "logging_steps": 1, "save_steps": 2}
    trainer = hugging_face(tmp_path, **options)
    trainer.train()
    logged = [record["loss"] for record in trainer.state.log_history[:4]]
    assert [event.loss for event in read(trial_file.read_bytes())] == pytest.approx(logged, 1e-3)

    hugging_face(tmp_path, max_steps=6, **options).train(str(tmp_path / "checkpoint-4"))
    text = (tmp_path / "checkpoint-6" / "trainer_state.json").read_text()
    saved = json.loads(json.loads(text)["stateful_callbacks"]["StabsearchGuard"])
    assert (saved["steps"], saved["rules"]["recent"][:4]) == (6, pytest.approx(logged, 1e-3))
    assert len(read(text)) == 6 and judge(text) is None


def test_a_loss_made_outside_the_model_is_still_guarded(tmp_path):
    trainer = hugging_face(tmp_path)
    trainer.compute_loss_func = lambda output, labels, **_: output.logits.mean() * math.nan
    with pytest.raises(ss.TrainingBroke, match="step 1"):
        trainer.train()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="a Trainer resumes only on torch 2.6")
def test_trainer_rewinds_and_its_checkpoints_remember(tmp_path):
    def trainer_with_guard(steps):
        trainer, guard = hugging_face(tmp_path, max_steps=steps), ss.Guard.for_trainer(rewind=True)
        trainer.remove_callback(type(guard))
        trainer.add_callback(guard)
        return trainer, guard

    trainer, guard = trainer_with_guard(6)
    trainer.model.lm_head.register_forward_hook(
        lambda _, inputs, output: output * (math.nan if trainer.state.global_step == 3 else 1)
    )
    trainer.train()
    assert [(each.step, each.steps_lost) for each in guard.rewinds] == [(4, 4)]
    assert trainer.lr_scheduler.last_epoch == 2 and trainer.model.lm_head.weight.isfinite().all()
    assert judge((tmp_path / "checkpoint-6" / "trainer_state.json").read_text()) is None
    trainer, resumed = trainer_with_guard(7)
    trainer.train(str(tmp_path / "checkpoint-6"))
    assert resumed.rewinds == guard.rewinds


class Regression(lightning.LightningModule):
    def __init__(self, bad_batch):
        super().__init__()
        self.layer, self.bad_batch = torch.nn.Linear(2, 1), bad_batch

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean() * (math.nan if index == self.bad_batch else 1)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(folder, bad_batch=None, resume=None, rewind=False, others=(), **options):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1)
    trainer = lightning.Trainer(
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[*others, ss.Guard.for_lightning(rewind=rewind), saving],
        accelerator="cpu",
        accumulate_grad_batches=2,
        **options,
    )
    data = torch.utils.data.DataLoader(torch.randn(32, 2), batch_size=4)
    trainer.fit(Regression(bad_batch), data, ckpt_path=resume)
    return trainer


def test_lightning_logs_the_broken_step_and_does_not_save_it(tmp_path):
    with pytest.raises(ss.TrainingBroke, match="step 3: the loss is NaN"):
        fit(tmp_path, bad_batch=5, max_epochs=1)
    assert judge(next(tmp_path.rglob("metrics.csv")).read_bytes()).outcome == "nonfinite"
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["step=2.ckpt"]


def test_lightning_rewinds(tmp_path):
    trainer = fit(tmp_path, bad_batch=5, max_epochs=1, rewind=True)
    assert [each.step for each in trainer.callbacks[0].rewinds] == [3]
    assert trainer.global_step == 4 and trainer.model.layer.weight.isfinite().all()


@pytest.mark.skipif(
    not hasattr(lightning.pytorch.callbacks, "WeightAveraging"), reason="this Lightning has none"
)
def test_lightnings_average_goes_back_too(tmp_path):
    averaging = lightning.pytorch.callbacks.WeightAveraging()
    trainer = fit(tmp_path, bad_batch=5, max_epochs=1, rewind=True, others=[averaging])
    assert trainer.global_step == 4 and trainer.model.layer.weight.isfinite().all()


def test_lightning_resumes_the_state(tmp_path, trial_file):
    fit(tmp_path, max_epochs=1)
    fit(tmp_path, resume=tmp_path / "step=4.ckpt", max_epochs=2)
    saved = torch.load(tmp_path / "step=8.ckpt")["callbacks"]["StabsearchGuard"]
    events = read(trial_file.read_bytes())
    assert [event.step for event in events] == list(range(1, 9))
    assert (saved["steps"], saved["rules"]["recent"]) == (8, [event.loss for event in events])


def test_the_manuals_lightning_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4)
    with pytest.raises(ss.TrainingBroke, match="step 2"):
        as_in_the_manual("lightning.Trainer").fit(Regression(bad_batch=1), data)


def test_a_callback_takes_no_model():
    with pytest.raises(ss.StabsearchError, match="finds the scaler by itself"):
        ss.Guard.for_lightning(scaler=None)
