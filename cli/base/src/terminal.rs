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

#[cfg(test)]
mod tests {
    use super::escaped;

    #[test]
    fn only_control_characters_change() {
        assert_eq!(escaped("a\u{1b}[2J\r\u{9b}\u{7f}".as_bytes()), br"a\x1b[2J\x0d\x9b\x7f");
        let plain = "é\t日本\n".as_bytes();
        (0..=plain.len()).for_each(|len| assert_eq!(escaped(&plain[..len]), plain[..len]));
    }
}
