//! Formatted text and the debug log. On the DSP, all variadic arguments are on the stack.

use super::{Call, Import, Reply, bad_call, returns};
use crate::report::Fault;

/// Wider fields are cut to this.
const WIDEST: usize = 4096;
const DEFAULT_PRECISION: usize = 6;
/// An estimate, for each character of the result.
const FORMAT_CYCLES: u64 = 20;

pub(super) const IMPORTS: &[Import] = &[
    ("snprintf", |c| to_buffer(c, c.sp)),
    ("vsnprintf", |c| to_buffer(c, c.r[3])),
    ("printf", |c| {
        let text = format(c, c.r[0], c.sp)?;
        c.machine.log(String::from_utf8_lossy(&text).trim_end().to_owned());
        returns(text.len() as u32)
    }),
    ("HAP_debug", |c| {
        let text = c.string(c.r[0], usize::MAX)?;
        debug(c, &text, c.r[2], c.r[3])
    }),
    ("HAP_debug_v2", |c| {
        let text = format(c, c.r[3], c.sp)?;
        debug(c, &text, c.r[1], c.r[2])
    }),
];

fn debug(call: &mut Call, text: &[u8], file: u32, line: u32) -> Reply {
    let path = if file == 0 { String::new() } else { call.text(file)? };
    let name = path.rsplit('/').next().unwrap_or_default();
    call.machine.log(format!("{name}:{line}: {}", String::from_utf8_lossy(text).trim_end()));
    returns(0)
}

/// `snprintf`, with its variadic arguments at that address.
fn to_buffer(call: &mut Call, arguments: u32) -> Reply {
    let text = format(call, call.r[2], arguments)?;
    if let Some(room) = (call.r[1] as usize).checked_sub(1) {
        call.write(call.r[0], &[&text[..text.len().min(room)], &[0]].concat())?;
    }
    returns(text.len() as u32)
}

/// The next variadic argument, of 4 bytes or, if `wide`, of 8. Each is aligned to its size.
fn argument(call: &mut Call, next: &mut u32, wide: bool) -> Result<u64, Fault> {
    let address = if wide { next.wrapping_add(7) & !7 } else { *next };
    *next = address.wrapping_add(if wide { 8 } else { 4 });
    let high = if wide { call.word(address.wrapping_add(4))? } else { 0 };
    Ok(u64::from(high) << 32 | u64::from(call.word(address)?))
}

/// A width or precision: digits, or `*` for an argument.
fn number(call: &mut Call, next: &mut u32, rest: &mut &[u8]) -> Result<usize, Fault> {
    if let Some(after) = rest.strip_prefix(b"*") {
        *rest = after;
        return Ok(((argument(call, next, false)? as i32).unsigned_abs() as usize).min(WIDEST));
    }
    Ok(run_of(rest, b"0123456789").iter().fold(0, |n, digit| (n * 10 + usize::from(digit - b'0')).min(WIDEST)))
}

/// Takes the leading bytes that are in `set` off `rest`.
fn run_of<'a>(rest: &mut &'a [u8], set: &[u8]) -> &'a [u8] {
    let (run, after) = rest.split_at(rest.iter().take_while(|byte| set.contains(byte)).count());
    *rest = after;
    run
}

/// Formats as `printf` does. `pattern` is the DSP's address of the format string, and `next` that of its arguments. `%e`
/// and `%g` give the right value, but in Rust's notation.
fn format(call: &mut Call, pattern: u32, mut next: u32) -> Result<Vec<u8>, Fault> {
    let pattern = call.string(pattern, usize::MAX)?;
    let mut rest = pattern.as_slice();
    let mut out = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'%' {
            out.push(byte);
            continue;
        }

        // Read `%[flags][width][.precision][length]conversion`.
        let flags = run_of(&mut rest, b"-+ #0");
        let width = number(call, &mut next, &mut rest)?;
        let precision = match run_of(&mut rest, b".") {
            [] => None,
            _ => Some(number(call, &mut next, &mut rest)?),
        };
        let wide = matches!(run_of(&mut rest, b"hljzt"), b"ll" | b"j");
        let conversion = rest.split_off_first().copied().unwrap_or(b'%');

        // Convert its argument.
        let float = b"fFeEgG".contains(&conversion);
        let value = if conversion == b'%' { 0 } else { argument(call, &mut next, wide || float)? };
        let digits = precision.unwrap_or(DEFAULT_PRECISION);
        let text: Vec<u8> = match conversion {
            b'%' => vec![b'%'],
            b'c' => vec![value as u8],
            b's' if value == 0 => b"(null)".to_vec(),
            b's' => call.string(value as u32, precision.unwrap_or(usize::MAX))?,
            b'd' | b'i' => (if wide { value as i64 } else { (value as i32).into() }).to_string().into(),
            b'u' => value.to_string().into(),
            b'o' => format!("{value:o}").into(),
            b'x' if !flags.contains(&b'#') => format!("{value:x}").into(),
            b'x' | b'p' => format!("{value:#x}").into(),
            b'X' => format!("{value:X}").into(),
            b'f' | b'F' => format!("{:.digits$}", f64::from_bits(value)).into(),
            b'e' | b'E' => format!("{:.digits$e}", f64::from_bits(value)).into(),
            b'g' | b'G' => f64::from_bits(value).to_string().into(),
            other => return bad_call(format!("the conversion %{} is not simulated", other.escape_ascii())),
        };

        // Padding goes at `split`: after the text, between a sign and its digits, or before it.
        let padding = width.saturating_sub(text.len());
        let (split, pad) = match () {
            _ if flags.contains(&b'-') => (text.len(), b' '),
            _ if flags.contains(&b'0') => (usize::from(text.starts_with(b"-")), b'0'),
            _ => (0, b' '),
        };
        out.extend([&text[..split], &vec![pad; padding], &text[split..]].concat());
    }
    call.charge(FORMAT_CYCLES * out.len() as u64);
    Ok(out)
}
