"""Parse amounts in the notations of bank exports, such as 1250.00, £1,250.00, (85.00), 1.250,00 and 85.00-."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .cells import CellParseError, is_text, raise_for_invalid_cells, try_cast


class Separators(NamedTuple):
    decimal: str
    thousands: str


# The keys are the values of data.decimal.
SEPARATORS = {"point": Separators(decimal=".", thousands=","), "comma": Separators(decimal=",", thousands=".")}
CURRENCY_PATTERN = r"(?:[A-Z]{0,2}\p{Sc}|[A-Z]{3})?"  # optional, such as £, US$ or EUR
AMOUNT_PATTERN = (
    rf"^(?P<leading_sign>[-+(]?)(?P<leading_currency>{CURRENCY_PATTERN})(?P<inner_sign>[-+(]?)"
    r"(?P<digits>[\d.,]+)(?P<exponent>(?:[eE][+-]?\d+)?)"
    rf"(?P<inner_currency>{CURRENCY_PATTERN})(?P<trailing_sign>[-)]?)(?P<trailing_currency>{CURRENCY_PATTERN})$"
)
VALID_SIGNS = pa.array(["", "+", "-", "()"])
NEGATIVE_SIGNS = pa.array(["-", "()"])
MAX_AMOUNT = 1e100  # exclusive; the check also rejects infinity and NaN
SAMPLE_SIZE = 1000


class AmountParser:
    """Infers one decimal mark for a whole column, and then converts the column to float64.

    Call `observe_batch` on every batch before `parse_batch` on any. `candidates` lists the keys of `SEPARATORS` that
    all valid cells allow, and `currencies` has the symbols and codes that occur. `str()` describes the format.
    """

    def __init__(self, decimal: str, config_key: str) -> None:
        """`decimal` is point, comma or auto. `config_key` is that setting's prefix, for error messages."""
        self.candidates = [mark for mark in SEPARATORS if decimal in (mark, "auto")]
        self.currencies: set[str] = set()
        self._is_configured = decimal != "auto"
        self._setting_name = f"{config_key}.decimal"
        self._ambiguous_example: str | None = None  # a cell whose value depends on the decimal mark

    def __str__(self) -> str:
        description = "number"
        for currency in self.currencies:
            description += f" in {currency}"
        if self._has_decimal_comma:
            description += ", decimal comma"
        return description

    @property
    def _has_decimal_comma(self) -> bool:
        return self.candidates == ["comma"]

    def observe_batch(self, column: pa.Array) -> None:
        """Narrow `candidates` and collect `currencies`. Raise `CellParseError` for mixed marks or currencies."""
        if len(self.candidates) > 1 and len(column) > SAMPLE_SIZE:
            # A sample usually determines the mark, which enables the fast path below.
            self.observe_batch(column[:SAMPLE_SIZE])
        if not is_text(column):
            return
        if self.candidates == ["point"] and try_cast(column, pa.float64()) is not None:
            return

        components = _extract_components(column)
        valid_masks = {mark: _compute_valid_mask(components, mark) for mark in SEPARATORS}
        is_amount = pc.or_(*valid_masks.values())
        if not self._is_configured:
            conflict_masks = {mark: pc.and_not(is_amount, valid_masks[mark]) for mark in self.candidates}
            self._narrow_candidates(column, conflict_masks)

        components = components.filter(is_amount)
        has_separator = pc.match_substring_regex(components.field("digits"), "[.,]")
        cells_with_separator = column.filter(is_amount).filter(has_separator)
        if len(cells_with_separator) and not self._ambiguous_example:
            self._ambiguous_example = cells_with_separator[0].as_py()
        self._collect_currencies(components)

    def parse_batch(self, column: pa.Array) -> pa.Array:
        """Return `column` as float64. Raise `CellParseError` for an invalid cell or an ambiguous decimal mark."""
        if len(self.candidates) > 1 and self._ambiguous_example:
            raise CellParseError(
                f"the mark in {self._ambiguous_example!r} may be for decimals or thousands. "
                f"Set {self._setting_name}=point or comma"
            )
        if pa.types.is_decimal(column.type) or column.type == pa.float32():
            # Casting through text gives the float64 that is nearest to the displayed value.
            amounts = column.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            amounts = column.cast(pa.float64(), safe=False)
        elif is_text(column):
            amounts = self._parse_text(column)
        else:
            raise CellParseError(f"it holds {column.type}, not amounts. Map another column")
        is_in_range = pc.less(pc.abs(amounts), MAX_AMOUNT)
        raise_for_invalid_cells(pc.invert(is_in_range), column, "is not an amount")
        return amounts

    def _narrow_candidates(self, column: pa.Array, conflict_masks: dict[str, pa.Array]) -> None:
        """Keep the marks without conflicts. `conflict_masks[mark]` is true for cells that need the other mark."""
        best_mark = min(conflict_masks, key=lambda mark: conflict_masks[mark].true_count)
        problem = (
            f"is not an amount with a decimal {best_mark}, as the others are. Correct it, or set {self._setting_name}"
        )
        raise_for_invalid_cells(conflict_masks[best_mark], column, problem, is_fatal=True)
        self.candidates = [mark for mark, mask in conflict_masks.items() if not mask.true_count]

    def _collect_currencies(self, components: pa.StructArray) -> None:
        for field_name in ("leading_currency", "inner_currency", "trailing_currency"):
            self.currencies.update(pc.unique(components.field(field_name)).to_pylist())
        self.currencies.discard("")
        if len(self.currencies) > 1:
            raise CellParseError(f"it mixes {' and '.join(sorted(self.currencies))}. Convert it to one currency")

    def _parse_text(self, column: pa.Array) -> pa.Array:
        if not self._has_decimal_comma:
            plain_amounts = try_cast(column, pa.float64())
            if plain_amounts is not None:
                return plain_amounts

        mark = self.candidates[0]
        components = _extract_components(column)
        invalid_mask = pc.and_not(column.is_valid(), _compute_valid_mask(components, mark))
        raise_for_invalid_cells(invalid_mask, column, "is not an amount")

        digits = pc.replace_substring(components.field("digits"), SEPARATORS[mark].thousands, "")
        digits = pc.replace_substring(digits, SEPARATORS[mark].decimal, ".")
        number_text = pc.binary_join_element_wise(digits, components.field("exponent"), "")
        magnitudes = pc.if_else(column.is_valid(), number_text, None).cast(pa.float64())
        is_negative = pc.is_in(_join_signs(components), NEGATIVE_SIGNS)
        return pc.if_else(is_negative, pc.negate(magnitudes), magnitudes)


def _extract_components(column: pa.Array) -> pa.StructArray:
    """Split each cell into the groups of `AMOUNT_PATTERN`, ignoring spaces and apostrophes. A mismatch is null."""
    text = pc.replace_substring_regex(column, r"[\s\p{Zs}'’]", "")
    text = pc.replace_substring(text, "−", "-")
    return pc.extract_regex(text, AMOUNT_PATTERN)


def _compute_valid_mask(components: pa.StructArray, mark: str) -> pa.Array:
    """Return a mask of the cells that are valid amounts with the decimal `mark`."""
    digits = pc.struct_field(components, "digits")
    has_valid_digits = pc.match_substring_regex(digits, _build_digits_pattern(SEPARATORS[mark]))
    has_valid_sign = pc.is_in(_join_signs(components), VALID_SIGNS)
    return pc.and_(has_valid_digits, has_valid_sign).fill_null(False)


def _join_signs(components: pa.StructArray) -> pa.Array:
    """Return each cell's sign characters as one string, such as "-" or "()"."""
    signs = [components.field(name) for name in ("leading_sign", "inner_sign", "trailing_sign")]
    return pc.binary_join_element_wise(*signs, "")


def _build_digits_pattern(separators: Separators) -> str:
    """Return a regex for an unsigned number. It allows groups of two digits, as in the Indian 12,34,567."""
    decimal = f"[{separators.decimal}]"
    thousands = f"[{separators.thousands}]"
    grouped_integer = rf"[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}}"
    return rf"^((\d+|{grouped_integer})({decimal}\d*)?|{decimal}\d+)$"
