//! A choice of pages, as it is typed into a print dialog.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use crate::error::Error;

/// This bounds the length of an error that repeats the ranges, and the work of choosing.
const MAX_RANGES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Range {
    first: usize,
    /// Without one, the range runs to the document's end.
    last: Option<usize>,
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|&number| number > 0);
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        let (first, last) = match (first.trim(), last.trim()) {
            ("", last) => (1, Some(number(last)?)),
            (first, "") => (number(first)?, None),
            (first, last) => (number(first)?, Some(number(last)?)),
        };
        let is_ascending = last.is_none_or(|last| first <= last);
        is_ascending.then_some(Self { first, last })
    }
}

/// Page numbers from 1, such as `2-4,7,9-`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PageRanges(Vec<Range>);

impl PageRanges {
    /// Lists each chosen page once, in the document's order. A range may end past the last page,
    /// but must not start there.
    pub(crate) fn numbers(&self, page_count: usize) -> Result<Vec<usize>, Error> {
        let mut is_chosen = vec![false; page_count];
        for range in &self.0 {
            if range.first > page_count {
                return Err(Error::NoSuchPage {
                    number: range.first,
                    page_count,
                });
            }
            let last = range.last.unwrap_or(page_count).min(page_count);
            is_chosen[range.first - 1..last].fill(true);
        }
        let numbers = 1..=page_count;
        Ok(numbers.filter(|number| is_chosen[number - 1]).collect())
    }
}

impl FromStr for PageRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.split(',').count() > MAX_RANGES {
            return Err(format!("at most {MAX_RANGES} ranges of pages may be given"));
        }
        let ranges: Option<Vec<Range>> = text.split(',').map(Range::parse).collect();
        ranges.map(Self).ok_or_else(|| {
            "pages are numbers from 1 or rising ranges, with commas between them, such as 2-4,7,9-"
                .into()
        })
    }
}

impl TryFrom<String> for PageRanges {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for PageRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |&Range { first, last }: &Range| match last {
            None => format!("{first}-"),
            Some(last) if last == first => format!("{first}"),
            Some(last) => format!("{first}-{last}"),
        };
        let ranges: Vec<String> = self.0.iter().map(describe).collect();
        f.write_str(&ranges.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_ten(text: &str) -> Result<Vec<usize>, Error> {
        text.parse::<PageRanges>().unwrap().numbers(10)
    }

    #[test]
    fn pages_come_once_and_in_order() {
        assert_eq!(of_ten("9-, 2 - 4,7,3").unwrap(), [2, 3, 4, 7, 9, 10]);
        assert_eq!(of_ten("-2,10-99").unwrap(), [1, 2, 10]);
    }

    #[test]
    fn a_range_past_the_end_is_told_the_count() {
        let message = of_ten("1,11-12").unwrap_err().to_string();
        assert_eq!(message, "has no page 11: its last page is 10");
    }

    #[test]
    fn what_is_no_range_is_refused() {
        for text in ["", "-", "0", "4-2", "1,,2", "a", "1-2-3", "1.5"] {
            assert!(text.parse::<PageRanges>().is_err(), "{text}");
        }
    }
}
