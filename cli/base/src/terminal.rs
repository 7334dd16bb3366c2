//! Keeps the text of files, such as a model's names and tokens, from controlling the terminal.

/// `text` with each control character but newline and tab spelt out, as in `\x1b`. It need not be whole UTF-8, since a token
/// may end within a character.
pub fn escaped(text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() && !matches!(letter, '\n' | '\t') {
                out.extend(format!("\\x{:02x}", u32::from(letter)).bytes());
            } else {
                out.extend(letter.encode_utf8(&mut [0; 4]).bytes());
            }
        }
        out.extend(chunk.invalid());
    }
    out
}

/// Escapes a text that comes in pieces, such as tokens. Two of those may each have half of a control character.
#[derive(Default)]
pub struct Escaper {
    held_back: Option<u8>,
}

impl Escaper {
    /// The first byte of U+0080 to U+009F, which are the only control characters that take more than one.
    const CONTROL_START: u8 = 0xc2;

    /// The next `piece`, [`escaped`]. If its last byte may start a control character, that comes with the piece after it.
    pub fn escape(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut text = [self.held_back.as_slice(), piece].concat();
        self.held_back = text.pop_if(|&mut last| last == Self::CONTROL_START);
        escaped(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::{Escaper, escaped};

    #[test]
    fn a_text_is_escaped_alike_however_it_is_cut() {
        let text = "a\u{9b}2J\u{1b}£\u{85}日\n".as_bytes();
        for len in 1..=text.len() {
            let mut escaper = Escaper::default();
            assert_eq!(Vec::from_iter(text.chunks(len).flat_map(|piece| escaper.escape(piece))), escaped(text));
        }
    }

    #[test]
    fn only_control_characters_change() {
        assert_eq!(escaped("a\u{1b}[2J\r\u{9b}\u{7f}".as_bytes()), br"a\x1b[2J\x0d\x9b\x7f");
        let plain = "é\t日本\n".as_bytes();
        (0..=plain.len()).for_each(|len| assert_eq!(escaped(&plain[..len]), plain[..len]));
    }
}
