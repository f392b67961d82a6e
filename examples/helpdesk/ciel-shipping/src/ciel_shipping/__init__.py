"""A Ciel toolset that quotes a carrier's prices."""

import math
from typing import Annotated

import ciel
from pydantic import Field

__all__ = ["Settings", "shipping_price", "toolset"]


class Settings(ciel.Settings):
    """Each tenant has its own."""

    base_dollars: int = 5
    dollars_per_kilogram: int = 2


toolset = ciel.Toolset("shipping", description="Quote a carrier's prices.", settings=Settings)


@toolset.tool(read_only=True)
def shipping_price(kilograms: Annotated[float, Field(gt=0, le=30)], *, settings: Settings) -> str:
    """Get the price of shipping a parcel.

    Args:
        kilograms: The parcel's weight.
    """
    dollars = settings.base_dollars + settings.dollars_per_kilogram * math.ceil(kilograms)
    return f"Shipping {kilograms:g} kg costs ${dollars}."
