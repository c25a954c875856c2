//! Writes a value so that a spreadsheet shows it as it is.
//!
//! CSV has no types. Excel, LibreOffice and Sheets all run a cell that looks like a formula, quoted or not, and turn one
//! that looks like a number into a number. An apostrophe in front keeps either as text.

use std::borrow::Cow;

use serde_json::value::RawValue;

/// The second half are the full-width forms, which East Asian versions of Excel read alike.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// A spreadsheet keeps this many digits of a number.
const EXACT_DIGITS: usize = 15;
/// Excel shows a longer number as `1.23457E+11`, which is useless for an account or a bar code.
const SHOWN_DIGITS: usize = 11;
/// Excel's cells hold 32,767 UTF-16 units, and it spills the rest of a longer text into rows of its own.
const LONGEST_CELL: usize = 32_700;
const CUT_MARK: &str = " [cut; the output file has the rest]";

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether it is an amount without a sign, such as `1,250.00` or `12,5%`.
fn is_amount(text: &str) -> bool {
    let digits = text.strip_suffix('%').unwrap_or(text);
    digits.split(['.', ',']).all(is_digits)
}

fn is_formula(text: &str) -> bool {
    let trimmed = text.trim_start();
    let is_negative_amount = trimmed.strip_prefix('-').is_some_and(is_amount);
    text.starts_with(['\t', '\r']) || (trimmed.starts_with(FORMULA_STARTS) && !is_negative_amount)
}

/// Whether it is a code that would not survive as a number, such as `00123` or `12E4`.
fn is_numeric_code(text: &str) -> bool {
    if let Some((before, after)) = text.split_once(['e', 'E']) {
        return is_digits(before) && is_digits(after);
    }
    let has_leading_zero = text.len() > 1 && text.starts_with('0');
    is_digits(text) && (has_leading_zero || text.len() > SHOWN_DIGITS)
}

pub fn of_text(text: &str) -> Cow<'_, str> {
    if is_formula(text) || is_numeric_code(text.trim()) {
        format!("'{text}").into()
    } else {
        text.into()
    }
}

/// A number keeps the digits that the model wrote. A list or an object stays JSON, and `null` is an empty cell.
pub fn of_json(value: &RawValue) -> Cow<'_, str> {
    let json = value.get();
    if let Ok(text) = serde_json::from_str::<String>(json) {
        return of_text(&text).into_owned().into();
    }
    let unsigned = json.strip_prefix('-').unwrap_or(json);
    if json == "null" {
        "".into()
    } else if is_digits(unsigned) && unsigned.len() > EXACT_DIGITS {
        format!("'{json}").into()
    } else {
        json.into()
    }
}

/// Returns `None` if the cell is short enough as it is.
pub fn shortened(cell: &str) -> Option<String> {
    let mut units = 0;
    let (end, _) = cell.char_indices().find(|(_, character)| {
        units += character.len_utf16();
        units > LONGEST_CELL
    })?;
    Some(format!("{}{CUT_MARK}", &cell[..end]))
}
