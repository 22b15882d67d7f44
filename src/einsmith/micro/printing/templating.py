"""Fills in the templates of a microcontroller's C."""

from functools import partial

from einsmith.export.files import render_in

render = partial(render_in, __package__)
