//! Validation and comparison of room names and user names.

use unicode_normalization::UnicodeNormalization;

const MAX_NAME: usize = 32;

/// Invisible, but they shape emoji, and words in Persian and in Indic scripts.
const SHAPERS: [char; 3] = ['\u{200C}', '\u{200D}', '\u{FE0F}'];

pub fn is_room(room: &str) -> bool {
    (1..=MAX_NAME).contains(&room.len())
        && room.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// The error message is shown to the user.
pub fn check_name(name: &str) -> Result<(), String> {
    if !(1..=MAX_NAME).contains(&name.chars().count()) {
        return Err(format!("A name is 1 to {MAX_NAME} characters."));
    }
    let mut previous = ' ';
    for letter in name.chars() {
        let shapes = SHAPERS.contains(&letter) && !previous.is_ascii();
        if is_invisible(letter) && !shapes {
            return Err(format!("The name has an invisible character, U+{:04X}.", letter as u32));
        }
        previous = letter;
    }
    Ok(())
}

/// Returns one key for names that differ only in case, Unicode normalization, spaces or `SHAPERS`.
pub fn fold_name(name: &str) -> String {
    let normalized: String = name.replace(SHAPERS, "").nfkd().collect();
    normalized.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Controls, line separators, the blank Braille cell and Unicode's default ignorable code points.
fn is_invisible(letter: char) -> bool {
    letter.is_control()
        || matches!(letter as u32,
            0xAD | 0x34F | 0x61C | 0x115F..=0x1160 | 0x17B4..=0x17B5 | 0x180B..=0x180F
            | 0x200B..=0x200F | 0x2028..=0x202E | 0x2060..=0x206F | 0x2800 | 0x3164
            | 0xFE00..=0xFE0F | 0xFEFF | 0xFFA0 | 0xFFF0..=0xFFFC | 0x1BCA0..=0x1BCA3
            | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF)
}
