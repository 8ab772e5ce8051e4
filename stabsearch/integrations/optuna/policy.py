"""The numbers by which a study is read. docs/optuna.md explains the rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StudyPolicy:
    # A parameter with up to this many values keeps them all. Beyond, it is read as a range.
    listed_values: int = 8
    # Parameters become axes of the map until it would have more cells than this.
    max_cells: int = 2000
    # With fewer reports than this, the first is taken to come after some training.
    dense_reports: int = 20
    # A COMPLETE trial was cut short if those at lower rates all ran this many times as long.
    short_ratio: float = 2.0
    # Trials that ended for no known reason are failures if their rates are higher than the
    # others', with this significance. But not one whose cell survived this many times its rate.
    significance: float = 0.01
    harmless_ratio: float = 4.0
    # A RUNNING trial has been killed once this many that began after it are complete.
    overtaken: int = 3
    # Running trials are given outcomes by a limit that is drawn with this multiple of its sd.
    boldness: float = 2.0
    # Where a range of rates starts at 0, random ones reach this factor below its top.
    open_range: float = 1e6


STUDY = StudyPolicy()
