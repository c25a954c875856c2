//! When a batch takes an answer for a loop. A page may honestly repeat itself for a long while: in a form's empty rows,
//! a column of zeros, dot leaders or rules.

use serde_json::{Value, json};
use tapetum_engine::RepetitionDetection;

/// It ends an answer once the same tokens have gone round for 1,280 to 2,560 tokens, which is more than a page of 60
/// empty rows of 20 cells has. A short pattern is found too, since some multiple of it lies within these sizes.
pub const WHILE_ANSWERING: RepetitionDetection = RepetitionDetection {
    min_pattern_size: 256,
    max_pattern_size: 512,
    min_count: 5,
};

/// An answer that has run into its limit never found its end, so less is proof enough. These sizes are in bytes.
const AT_LIMIT: RepetitionDetection = RepetitionDetection {
    min_pattern_size: 16,
    max_pattern_size: 4096,
    min_count: 8,
};

/// Judges the text of an answer that has run into the limit on tokens.
pub fn was_cut_off_in_loop(text: &str) -> bool {
    // The limit may have come in the middle of a character.
    let whole_characters = text
        .strip_suffix(char::REPLACEMENT_CHARACTER)
        .unwrap_or(text);
    AT_LIMIT.ends_in_loop(whole_characters.as_bytes())
}

/// Gives [`WHILE_ANSWERING`] as a request's `repetition_detection`.
pub fn as_field() -> Value {
    json!({
        "min_pattern_size": WHILE_ANSWERING.min_pattern_size,
        "max_pattern_size": WHILE_ANSWERING.max_pattern_size,
        "min_count": WHILE_ANSWERING.min_count,
    })
}

#[cfg(test)]
mod tests {
    use super::{WHILE_ANSWERING, was_cut_off_in_loop};

    #[test]
    fn an_empty_form_is_no_loop_and_every_short_pattern_becomes_one() {
        let empty_row = [[1; 20].as_slice(), &[2]].concat();
        assert!(!WHILE_ANSWERING.ends_in_loop(&empty_row.repeat(60)));
        for size in 1..=512 {
            let answer: Vec<usize> = (0..size).cycle().take(2560).collect();
            assert!(WHILE_ANSWERING.ends_in_loop(&answer), "{size}");
        }
    }

    #[test]
    fn dot_leaders_at_the_limit_are_no_loop() {
        assert!(!was_cut_off_in_loop(&format!("Index {}", ".".repeat(100))));
        let looping = format!("Index {}\u{fffd}", "and so on, ".repeat(20));
        assert!(was_cut_off_in_loop(&looping));
    }
}
