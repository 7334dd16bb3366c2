//! llama.cpp's options of one hyphen and several letters, which clap would take for several options.

use std::ffi::OsString;

const OPTIONS: [(&str, &str); 6] = [
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("-hff", "--hf-file"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-ub", "--ubatch"),
];

/// Options whose value may start with a hyphen.
const BEFORE_TEXT: [&str; 3] = ["-p", "--prompt", "--system"];

/// Replaces each of [`OPTIONS`] in a command line by its long form. They are llama.cpp's options of one hyphen and several
/// letters, such as `-hf`, which clap would take for several options.
pub fn spelt_out(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let subcommand = arguments.iter().skip(1).find(|argument| !argument.as_encoded_bytes().starts_with(b"-"));
    // All that follows `exec` may be another program's.
    if subcommand.is_some_and(|name| name == "exec") {
        return arguments;
    }
    // Whether the next argument is an option's free text, which is left as it is.
    let mut is_text = false;
    for argument in arguments.iter_mut().skip(1) {
        if std::mem::take(&mut is_text) {
            continue;
        }
        if argument == "--" {
            break;
        }
        is_text = BEFORE_TEXT.iter().any(|option| argument == option);
        if let Some((_, long)) = OPTIONS.iter().find(|(short, _)| argument == short) {
            *argument = long.into();
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_our_own_options_change() {
        for (typed, expected) in [
            ("hexrock run -hf a/b -ctk q8_0", "hexrock run --hf-repo a/b --cache-type-k q8_0"),
            ("hexrock run -p -hf -ub 8 -- -hf", "hexrock run -p -hf --ubatch 8 -- -hf"),
            ("hexrock run -p -p -hf exec/b", "hexrock run -p -p --hf-repo exec/b"),
            ("hexrock -v exec llama-cli -hf a/b", "hexrock -v exec llama-cli -hf a/b"),
        ] {
            assert_eq!(super::spelt_out(typed.split(' ').map(Into::into).collect()).join(" ".as_ref()), expected);
        }
    }
}
