"""Renders a spreadsheet cell's value with its number format, as a spreadsheet in an English locale displays it."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache

from sitepilot_engine.errors import ConfigError

_TOKEN_PATTERN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]0+|y+|m+|d+|h+|s+(?:\.0+)?|.', re.IGNORECASE
)
_DIGIT_PLACEHOLDERS = frozenset("0#?")
_MONTH_NAMES = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAY_NAMES = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
# The built-in date formats, as openpyxl names them, follow each computer's locale. They are rendered as ISO 8601.
_LOCALE_DATE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm", "General": "yyyy-mm-dd hh:mm:ss"}
_SERIAL_EPOCH = datetime(1899, 12, 30)


def format_cell(value: object, number_format: str) -> str:
    """Raise ConfigError if `number_format` has a fraction or a condition."""
    match value:
        case None:
            return ""
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float():
            return _format_number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), number_format)
        case datetime():
            return _format_date(value, number_format)
        case date():
            return _format_date(datetime.combine(value, time()), number_format)
        case time():
            return _format_date(datetime.combine(_SERIAL_EPOCH, value), number_format)
        case timedelta():
            return "-" * (value.days < 0) + _format_date(_SERIAL_EPOCH + abs(value), number_format)
    return str(value)


@cache
def _split_sections(number_format: str) -> list[list[str]]:
    """Return the tokens of the sections for positive numbers, negative numbers and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN_PATTERN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _render_literal(token: str) -> str:
    if token.startswith("[$"):  # a currency symbol and a locale, such as [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):  # a colour, or padding
        return ""
    return token[1:-1] if token.startswith('"') else token.removeprefix("\\")


def _format_number(number: Decimal, number_format: str) -> str:
    sections = _split_sections(number_format)
    section_index = 1 if number < 0 else 0 if number else 2
    if section_index >= len(sections) or "@" in sections[section_index]:
        section_index = 0
    tokens = sections[section_index]
    if "/" in tokens or any(token.startswith(("[<", "[>", "[=")) for token in sections[0]):
        raise ConfigError(f"the format {number_format} is not supported. Format the cell as General, Number or Text.")
    sign = "-" if number < 0 and not section_index else ""
    texts = [f"{abs(number):f}" if token.lower() in ("general", "@") else _render_literal(token) for token in tokens]
    if _DIGIT_PLACEHOLDERS.intersection(tokens):
        with localcontext(rounding=ROUND_HALF_UP):
            digits = _fill_digit_placeholders(abs(number), tokens, texts)
        sign = sign if digits.strip("0") else ""
    return sign + "".join(texts).strip()


def _fill_digit_placeholders(number: Decimal, tokens: list[str], texts: list[str]) -> str:
    """Write the digits of `number` into `texts`, which is parallel to `tokens`, and return them."""
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    digit_indexes = [index for index, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    integer_indexes = [index for index in digit_indexes if index < point_index]
    fraction_indexes = digit_indexes[len(integer_indexes) :]
    number, has_separators = number * 100 ** tokens.count("%"), False
    for index, token in enumerate(tokens):
        if token == "," and index > digit_indexes[0]:
            texts[index] = ""
            if index < digit_indexes[-1]:
                has_separators = True
            else:
                number /= 1000
        elif re.fullmatch(r"[eE][+-]0+", token):
            step = max(1, len(integer_indexes))
            exponent = Decimal(f"{number:.{len(fraction_indexes)}e}").adjusted() // step * step if number else 0
            number = number.scaleb(-exponent)
            exponent_sign = "-" if exponent < 0 else token[1].strip("-")
            texts[index] = f"{token[0]}{exponent_sign}{abs(exponent):0{len(token) - 2}}"
    integer_digits, _, fraction_digits = f"{number:.{len(fraction_indexes)}f}".partition(".")
    integer_digits = integer_digits.lstrip("0").zfill(sum(tokens[index] == "0" for index in integer_indexes))
    digit_texts = [
        digit + "," * (has_separators and power > 0 and power % 3 == 0)
        for power, digit in enumerate(reversed(integer_digits))
    ]
    for power, index in enumerate(reversed(integer_indexes)):
        texts[index] = "".join(digit_texts[power : power + 1])
    for offset, index in enumerate(fraction_indexes):
        texts[index] = fraction_digits[offset] if tokens[index] == "0" or int(fraction_digits[offset:]) else ""
    first_index = integer_indexes[0] if integer_indexes else point_index
    texts[first_index] = "".join(reversed(digit_texts[len(integer_indexes) :])) + texts[first_index]
    return integer_digits + fraction_digits


def _format_date(moment: datetime, number_format: str) -> str:
    tokens = _split_sections(_LOCALE_DATE_FORMATS.get(number_format, number_format))[0]
    codes = [token.lower() for token in tokens]
    if not any(code.startswith("s") and "." in code for code in codes):
        moment = (moment + timedelta(milliseconds=500)).replace(microsecond=0)
    is_12_hour_clock = "am/pm" in codes or "a/p" in codes
    units = [match[1] if (match := re.fullmatch(r"\[?([ymdhs])\1*(?:\]|\.0+)?", code)) else "" for code in codes]
    texts = []
    for index, (code, unit) in enumerate(zip(codes, units, strict=True)):
        if code in ("am/pm", "a/p"):
            texts.append(tokens[index].split("/")[moment.hour >= 12])
        elif not unit:
            texts.append(_render_literal(tokens[index]))
        elif code.startswith("["):  # elapsed time
            elapsed_count = (moment - _SERIAL_EPOCH) // timedelta(seconds={"h": 3600, "m": 60}.get(unit, 1))
            texts.append(f"{elapsed_count:0{len(code) - 2}}")
        elif unit == "m" and ("".join(units[:index]).endswith("h") or "".join(units[index + 1 :]).startswith("s")):
            texts.append(f"{moment.minute:0{len(code)}}")
        else:
            texts.append(_format_date_field(moment, code, is_12_hour_clock=is_12_hour_clock))
    return "".join(texts).strip()


def _format_date_field(moment: datetime, code: str, *, is_12_hour_clock: bool) -> str:
    width = len(code)
    match code[0]:
        case "y":
            return f"{moment.year:04}"[0 if width > 2 else 2 :]
        case "m" if width > 2:
            return _MONTH_NAMES[moment.month - 1][: {3: 3, 5: 1}.get(width)]
        case "d" if width > 2:
            return _DAY_NAMES[moment.weekday()][: 3 if width == 3 else None]
        case "s":
            seconds_code, point, fraction_code = code.partition(".")
            return f"{moment.second:0{len(seconds_code)}}{point}" + f"{moment.microsecond:06}"[: len(fraction_code)]
    hour = (moment.hour - 1) % 12 + 1 if is_12_hour_clock else moment.hour
    return str({"m": moment.month, "d": moment.day, "h": hour}[code[0]]).zfill(width)
