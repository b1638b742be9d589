"""Fits of the item effects alone, which cover the rows that the fit of the shared coefficients leaves out."""

import numpy as np

from tldp_core.demand.fitted_rows import FittedRows
from tldp_core.demand.item_effects import NO_ITEMS, ItemTable, merge_tables
from tldp_core.demand.model import FittedModel, reset_to_prior
from tldp_core.demand.training_data import TrainingData

_CHUNK_ROWS = 20_000
"""Bounds the memory of the design matrix."""


def refit_items(model: FittedModel, data: TrainingData) -> FittedModel:
    """Return `model` with item effects that are estimated from their prior and all rows of `data`."""
    return add_closed_rows(model._replace(items=model.items._replace(closed=NO_ITEMS)), data)


def add_closed_rows(model: FittedModel, data: TrainingData) -> FittedModel:
    """Return `model` with its item effects updated by the new rows `data`, and without provisional effects."""
    model = model._replace(items=model.items._replace(provisional=NO_ITEMS))
    closed = merge_tables([model.items.closed, _compute_posteriors(model, data)])
    return model._replace(items=model.items._replace(closed=closed))


def set_open_rows(model: FittedModel, data: TrainingData) -> FittedModel:
    """Return `model`, which has no provisional effects, with those that the open rows `data` give."""
    return model._replace(items=model.items._replace(provisional=_compute_posteriors(model, data)))


def inherit_rows(model: FittedModel, data: TrainingData) -> FittedModel:
    """Return the transfer `model` as if its source had also had the rows `data`, whose items it has not trained on."""
    inherited = merge_tables([model.items.inherited, _compute_posteriors(reset_to_prior(model), data)])
    return model._replace(items=model.items._replace(inherited=inherited))


def _compute_posteriors(model: FittedModel, data: TrainingData) -> ItemTable:
    """Return the posteriors of the items in `data`, with their posteriors in `model` as the priors."""
    if not data.has_items:
        return NO_ITEMS
    # `FittedRows` applies the inherited corrections, and here the model's own are fixed too.
    model = model._replace(prior=model.prior._replace(cells=model.cells, boosted_trees=model.boosted_trees))
    order, tables = np.argsort(data.item_key, kind="stable"), [NO_ITEMS]
    for start in range(0, len(order), _CHUNK_ROWS):
        # Only the last item of the previous chunk can have rows in this one.
        chunk_model = model._replace(items=model.items._replace(provisional=tables[-1]))
        rows = FittedRows(chunk_model, data.select_rows(order[start : start + _CHUNK_ROWS]), is_item_update=True)
        rows.fit_item_effects()
        tables.append(rows.items.to_table() if rows.items else NO_ITEMS)
    return merge_tables(tables)
