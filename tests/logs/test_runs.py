"""Files that hold several runs, or whose steps are hard to find."""

import json
import math
import random

import pytest
from click.testing import CliRunner

from stabsearch.cli.main import commands

STEPS = range(10, 1010, 10)


def falling(start=2.4, end=0.4, steps=STEPS, seed=0, pace=150):
    noise = random.Random(seed)
    return {
        step: round((end + (start - end) * math.exp(-step / pace)) * noise.gauss(1, 0.02), 4)
        for step in steps
    }


def breaking(level):
    return {s: x if s < 600 else level + x / 50 for s, x in falling(seed=1).items()}


def lines(form, curve):
    return "".join(form.format(step, loss) + "\n" for step, loss in curve.items())


def interleaved(form, good, bad):
    rows = [(name, s, run[s]) for s in STEPS for name, run in (("good", good), ("bad", bad))]
    return "".join(form.format(*row) + "\n" for row in rows)


def in_turn(form, good, bad):
    runs = {"bad": bad, "good": good}
    return "".join(form.format(n, s, x) + "\n" for n, run in runs.items() for s, x in run.items())


def wide(header, good, bad, copies=1):
    rows = ([s, *[good.get(s, "")] * copies, *[bad[s]] * copies] for s in STEPS)
    return header + "\n" + "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


def wandb(names, good, bad):
    columns = [f'"{name} - train/loss{end}"' for name in names for end in ("", "__MIN", "__MAX")]
    return wide(",".join(['"Step"', *columns]), good, bad, copies=3)


def newest_first(table):
    header, *rows = table.splitlines(keepends=True)
    return header + "".join(rows[::-1])


JSON = '{{"run_name": "{}", "step": {}, "loss": "{}"}}'
LONG = "{0},lr,0.1,1700{1},{1}\n{0},loss,{2},1700{1},{1}\n{0},accuracy,0.9,1700{1},{1}"
LONG_JSON = '{{"run": "{}", "step": {}, "metric": "train/loss", "value": "{}"}}'
# Each takes the two curves, and is given with the name that it has for the bad one.
LAYOUTS = {
    "interleaved": ("bad", lambda *c: "run,step,loss\n" + interleaved("{},{},{}", *c)),
    "in turn": ("bad", lambda *c: "Run ID,step,loss\n" + in_turn("{},{},{}", *c)),
    "newest first": ("bad", lambda *c: newest_first(LAYOUTS["interleaved"][1](*c))),
    "any column": ("bad", lambda *c: "optimizer,step,loss\n" + interleaved("{},{},{}", *c)),
    "any column, in turn": ("bad", lambda *c: "name,step,loss\n" + in_turn("{},{},{}", *c)),
    "a setting": (
        "lr 0.3",
        lambda *c: (
            "time,lr,step,loss\n"
            + interleaved("{1}.5,{0},{1},{2}", *c).replace("good", "0.1").replace("bad", "0.3")
        ),
    ),
    "two columns": (
        "x, bad",
        lambda *c: "experiment,model,step,loss\n" + interleaved("x,{},{},{}", *c),
    ),
    "json lines": ("bad", lambda *c: interleaved(JSON, *c)),
    "json lines, in turn": ("bad", lambda *c: in_turn(JSON, *c)),
    "text": ("bad", lambda *c: interleaved("run={} step={} loss={}", *c)),
    "tagged text": ("bad", lambda *c: interleaved("[{}] step {} loss {}", *c)),
    "prefixed text": ("bad", lambda *c: interleaved("{} | step {} | loss {}", *c)),
    "ray's text": ("bad pid=7", lambda *c: interleaved("({} pid=7) step {} loss {}", *c)),
    "wandb, resaved": ("lr=2", lambda *c: wide("Step,lr=1 - loss,lr=2 - loss", *c)),
    "prefixed columns": ("big", lambda *c: wide("step,baseline/loss,big/loss", *c)),
    "long": ("bad", lambda *c: "run_id,key,value,timestamp,step\n" + interleaved(LONG, *c)),
    "long json": ("bad", lambda *c: in_turn(LONG_JSON, *c)),
    "tensorboard's frame": (
        "bad",
        lambda *c: "run,tag,step,value\n" + in_turn("{},Loss/train,{},{}", *c),
    ),
    "wandb": ("weight-decay", lambda *c: wandb(["base", "weight-decay"], *c)),
    "wandb, named as splits": ("test", lambda *c: wandb(["val-2", "test"], *c)),
    "wandb, named freely": (
        "lr=3, no - loss: 1",
        lambda *c: wandb(["a", "lr=3, no - loss: 1"], *c),
    ),
    "numbered columns": ("seed2", lambda *c: wide("step,loss_seed1,loss_seed2", *c)),
    "folders as columns": ("dev", lambda *c: wide("step,a/train/loss,dev/train/loss", *c)),
    "equal columns": ("column 3", lambda *c: wide("step,loss,loss", *c)),
    "one after the other": ("1", lambda good, bad: in_turn("step {1} loss {2}", good, bad)),
}


@pytest.fixture
def inspect(tmp_path):
    def inspect(log, *options, name="log"):
        (tmp_path / name).write_text(log)
        done = CliRunner().invoke(commands, ["inspect", str(tmp_path / name), *options])
        return json.loads(done.stdout) if "--json" in options else done.output

    return inspect


@pytest.mark.parametrize("level", [math.nan, 7.0])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_broken_run_is_found_and_named(inspect, layout, level):
    name, write = LAYOUTS[layout]
    log = write(falling(), breaking(level))
    found = inspect(log, "--json")
    assert (found["healthy"], found["first_bad_step"], found["run"]) == (False, 600, name)
    assert sorted(run["healthy"] for run in found["runs"]) == [False, True]
    assert inspect(log).startswith(f"Broken at step 600 of run {name}: ")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_runs_at_different_levels_are_not_mixed(inspect, layout):
    found = inspect(LAYOUTS[layout][1](falling(), falling(90, 30)), "--json")
    assert (found["healthy"], found["warnings"], found["losses_read"]) == (True, [], 200)
    assert [run["last_step"] for run in found["runs"]] == [1000, 1000]


@pytest.mark.parametrize("form", ["{1},{2}", "step {1} loss {2}"])
def test_runs_that_nothing_tells_apart_are_judged_by_their_turn(inspect, form):
    log = "step,loss\n" + interleaved(form, falling(), breaking(7.0))
    assert inspect(log, "--json")["first_bad_step"] == 600
    healthy = inspect("step,loss\n" + interleaved(form, falling(), falling(90, 30)), "--json")
    assert (healthy["healthy"], healthy["warnings"]) == (True, [])


def test_runs_that_never_share_a_step(inspect):
    pairs = zip(falling().values(), breaking(7.0).items(), strict=True)
    log = "name,step,loss\n" + "".join(f"a,{s - 5},{x}\nb,{s},{y}\n" for x, (s, y) in pairs)
    assert inspect(log).startswith("Broken at step 600 of run b")


def test_generated_text_in_a_cell_is_not_read(inspect):
    log = "step,loss,sample\n" + lines("{},{},loss is nan", falling())
    assert inspect(log).startswith("Healthy: 100 logged losses")


def test_a_wide_tables_short_rows_stay_in_their_runs(inspect):
    rows = [f"{s},{x + 50},{x}" if s < 500 else f"{s},{x + 50}" for s, x in falling().items()]
    found = inspect("\n".join(["step,loss,loss", *rows, ""]), "--json")
    assert [(run["healthy"], run["last_step"]) for run in found["runs"]] == [
        (True, 1000),
        (True, 490),
    ]


def test_a_heading_that_never_moves_hides_no_loss(inspect):
    assert not inspect(lines("batch 50/50\nloss {1}", breaking(30.0)), "--json")["healthy"]


def test_the_step_may_be_a_wide_tables_last_column(inspect):
    log = "a - loss,Step\n" + lines("{1},{0}", breaking(7.0))
    assert inspect(log).startswith("Broken at step 600 of run a")


def test_a_run_that_is_shorter_than_its_table_is_not_broken(inspect):
    found = inspect(wandb("ab", falling(steps=STEPS[:30]), falling()), "--json")
    assert [(run["healthy"], run["last_step"]) for run in found["runs"]] == [
        (True, 300),
        (True, 1000),
    ]


@pytest.mark.parametrize("column", ["run", "name", "minute"])
def test_a_column_that_moves_with_the_steps_does_not_cut_a_run_up(inspect, column):
    rows = [f"{step // 20},{step},{loss}\n" for step, loss in breaking(7.0).items()]
    assert inspect(f"{column},step,loss\n" + "".join(rows), "--json")["first_bad_step"] == 600


def test_the_rows_of_one_step_in_a_long_table_are_read_together(inspect):
    form = "{0},loss,{1}\n{0},grad_norm,1.5"
    found = inspect("step,metric,value\n" + lines(form, breaking(math.nan)), "--json")
    assert (found["line"], found["lead_up"][-2]["grad_norm"]) == (120, 1.5)


def test_tensorboards_export_of_one_scalar(inspect):
    table = "Wall time,Step,Value\n" + lines("1700.5,{},{}", breaking(math.nan))
    found = inspect(table, "--json", name="run-exp_2-tag-train_loss.csv")
    assert (found["first_bad_step"], found["run"]) == (600, "exp_2")
    assert "taken for the training loss" in inspect(table)
    assert "holds accuracy" in inspect(table, name="run-a-tag-accuracy.csv")
    rows = [[1.7e9, step, loss] for step, loss in breaking(7.0).items()]
    assert inspect(json.dumps(rows), "--json")["first_bad_step"] == 600


PLAIN = "step {} loss {}"
STAGES = {
    "a little higher": lines(PLAIN, falling(3, 2)) + lines(PLAIN, falling(2.9, 2.7)),
    "higher and slow": lines(PLAIN, falling()) + lines(PLAIN, falling(1.0, 0.97)),
    "a short first": lines(PLAIN, falling(1, 0.2, STEPS[:6])) + lines(PLAIN, falling(5, 3)),
    "announced": lines(PLAIN, falling()) + "== Stage 2 ==\n" + lines(PLAIN, falling(3, 3)),
    "announced, at one level": (
        lines(PLAIN, falling()) + "Phase 2: distil\n" + lines(PLAIN, falling(0.4, 0.3))
    ),
    "of two losses": lines(PLAIN, falling()) + lines("step {} kd_loss {}", falling(9, 5)),
    "in a column": (
        "stage,step,loss\n" + lines("warm,{},{}", falling()) + lines("main,{},{}", falling(3, 3))
    ),
}


@pytest.mark.parametrize("kind", STAGES)
def test_stages_that_restart_their_count_are_judged_apart(inspect, kind):
    found = inspect(STAGES[kind], "--json")
    assert (found["healthy"], found["warnings"], found["last_step"]) == (True, [], 1000)
    assert len(found["runs"]) == 2


def test_two_short_runs_of_a_trainer_are_judged_apart(inspect):
    form = "{{'loss': {1}, 'learning_rate': 0.1, 'epoch': {0}e-4}}"
    found = inspect(lines(form, falling()) + lines(form, falling(9, 3)), "--json")
    assert (found["healthy"], found["warnings"], len(found["runs"])) == (True, [], 2)


def test_a_collapse_is_not_healed_by_the_run_that_follows_it(inspect):
    collapsed = {s: x if s < 850 else 2.3 + x / 50 for s, x in falling(pace=30).items()}
    assert not inspect(lines(PLAIN, collapsed), "--json")["healthy"]
    assert inspect(lines(PLAIN, collapsed) + lines(PLAIN, falling()), "--json")["run"] == "1"


def test_epochs_that_restart_their_count_stay_one_run(inspect):
    log = "".join(f"step {(s - 10) % 200 + 10} loss {x}\n" for s, x in breaking(7.0).items())
    found = inspect(log, "--json")
    assert (found["first_bad_step"], found["run"]) == (600, None)


@pytest.mark.parametrize("level", [math.nan, 7.0])
@pytest.mark.parametrize(
    "form",
    [
        "[12:00:01] INFO [step={}/9000]\n    optim/lr=0.1\n    train/CrossEntropyLoss={}",
        "---- Iteration {:,} ----\n\nloss: {}",
        "global_step: {}\naccuracy: 0.5\ntrain loss: {}",
    ],
)
def test_a_step_on_a_line_above(inspect, form, level):
    found = inspect(lines(form, breaking(level)), "--json")
    assert (found["first_bad_step"], found["steps_are_counted"]) == (600, False)


@pytest.mark.parametrize("line", ["Resuming from step 500", "max_steps: 900", "step: 5"])
def test_a_step_that_is_mentioned_once_hides_no_later_loss(inspect, line):
    assert not inspect(line + "\n" + lines("loss {1}", breaking(7.0)), "--json")["healthy"]


@pytest.mark.parametrize(
    "written",
    [
        "[response] The price of 1/2 pie is a loss of 3 coins.",
        "[output] and then my loss is nan",
        "So the total cost = 450 and he sold 3/4 of it.",
        "Step 2: Subtract to find the loss: 20 dollars is the answer.",
        "Step 1: Cost = 300\nStep 2: Loss = 20",
        "Once upon a time the loss was nan and he was sad, so he went home.",
        "Answer: he wrote that the loss was inf and left",
    ],
)
def test_generated_text_is_not_read(inspect, written):
    steps = [f"step {s // 10} loss {x}\n" for s, x in falling(steps=STEPS[:40]).items()]
    log = "".join(line + (written + "\n") * (at % 10 == 9) for at, line in enumerate(steps))
    assert inspect(log) == "Healthy: 40 logged losses, up to step 40.\n"


def test_a_log_that_is_written_in_sentences_is_read(inspect):
    log = lines("This is step {} of the run, and the loss: {}", falling())
    assert inspect(log) == "Healthy: 100 logged losses, up to step 1,000.\n"


@pytest.mark.parametrize(
    "form",
    [
        "iter {many} step {step} | loss train: {loss}",
        "micro_step {many} | step {step} | loss {loss}",
        "step {many} opt_step {step} loss {loss}",
        "step {many} | update {step} | loss {loss}",
        "iter {step} step {cycle} loss {loss}",
        "step 1 | iter {step} | loss {loss}",
        '{{"iter": {many}, "step": {step}, "loss": {loss}}}',
    ],
)
def test_of_two_counters_the_optimizers_is_taken(inspect, form):
    log = "".join(
        form.format(step=s, many=4 * s, cycle=s // 10 % 4, loss=x) + "\n"
        for s, x in breaking(7.0).items()
    )
    assert inspect(log, "--json")["first_bad_step"] == 600
