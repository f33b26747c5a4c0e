"""An asynchronous Optuna search: python search.py SITES.toml [TRIAL_COUNT [CONCURRENCY]]

A trial is asked for as soon as another has ended, so no slot waits for a whole batch. Only this machine needs Optuna.
"""

import random
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait

import sitepilot


def compute_loss(x, y):
    time.sleep(random.uniform(2, 10))  # stands for training
    return (x - 2) ** 2 + (y + 1) ** 2


def run_search(sites_file, trial_count=100, concurrency=12):
    import optuna

    study, trials = optuna.create_study(), {}
    with sitepilot.Executor([sites_file], walltime="10m") as executor:
        while trials or len(study.trials) < trial_count:
            while len(trials) < concurrency and len(study.trials) < trial_count:
                trial = study.ask()
                x, y = trial.suggest_float("x", -5, 5), trial.suggest_float("y", -5, 5)
                trials[executor.submit(compute_loss, x, y)] = trial
            for future in wait(trials, return_when=FIRST_COMPLETED).done:
                study.tell(trials.pop(future), future.result())
    print(f"best of {len(study.trials)} trials: {study.best_value:.4f} at {study.best_params}")


if __name__ == "__main__":
    run_search(sys.argv[1], *map(int, sys.argv[2:]))
