"""`call_tool` takes the path of a model's call: validation, settings, masking and encoding."""

from ciel.testing import call_tool

from ciel_shipping import shipping_price


def test_a_started_kilogram_counts_in_full() -> None:
    assert call_tool(shipping_price, {"kilograms": 2.5}).text == "Shipping 2.5 kg costs $11."


def test_a_tenant_can_have_its_own_rate() -> None:
    result = call_tool(shipping_price, {"kilograms": 1}, settings={"base_dollars": 0})
    assert result.text == "Shipping 1 kg costs $2."


def test_a_parcel_that_is_too_heavy_never_reaches_the_tool() -> None:
    assert call_tool(shipping_price, {"kilograms": 31}).error_kind == "invalid_arguments"
