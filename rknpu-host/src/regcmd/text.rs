//! Programs as text: one word a line, as block, offset and value in hexadecimal.

use super::fields::{LUT_ENTRY, Register};
use super::stream::{
    CNA, CORE, DPU, DPU_RDMA, ENABLE, MARKER, NEXT_ADDRESS, NEXT_AMOUNT, PC, Task, Word, block_of, chip_of, map_of,
};
use crate::{Chip, Error, Result};
use std::collections::{BTreeMap, BTreeSet};

const HEADER: [&str; 3] = ["block", "offset", "value"];

/// The cells of a line, up to any comment. None holds a separator or a quote, so quotes need not be paired up.
fn cells(line: &str) -> Vec<&str> {
    let is_between = |letter: char| letter.is_whitespace() || ",;|\"'\u{feff}".contains(letter);
    line.split('#').next().unwrap_or("").split(is_between).filter(|cell| !cell.is_empty()).collect()
}

fn hexadecimal(cell: &str) -> Option<u32> {
    u32::from_str_radix(cell.strip_prefix("0x").or(cell.strip_prefix("0X"))?, 16).ok()
}

/// Reads register commands from text, with one to a line as its block, offset and value in hexadecimal, each after `0x`. It
/// also takes them as editors and spreadsheets save them.
///
/// Cells may be quoted, and parted by blanks, commas, semicolons or bars. Lines may end in LF, CRLF or CR. Blank lines, `#`
/// comments, the header line and a byte-order mark are skipped.
pub fn parse(text: &str) -> Result<Vec<Word>> {
    let mut words = Vec::new();
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    for (index, line) in lines.enumerate() {
        let cells = cells(line);
        if cells.is_empty() || cells.iter().map(|cell| cell.to_lowercase()).eq(HEADER) {
            continue;
        }
        let word = || match cells[..] {
            [block, offset, value] => {
                let half = |cell| hexadecimal(cell)?.try_into().ok();
                Some(Word::new(half(block)?, half(offset)?, hexadecimal(value)?))
            }
            _ => None,
        };
        words.push(word().ok_or_else(|| {
            Error::Program(format!("line {} is not a block, an offset and a value, like 0x0201 0x1040 0xb1", index + 1))
        })?);
    }
    if words.is_empty() { Err(Error::Program("it has no words".into())) } else { Ok(words) }
}

/// Writes words as [`parse`] reads them.
pub fn format(words: &[Word]) -> String {
    HEADER.join("\t") + "\n" + &lines(words)
}

/// The same without the header.
pub fn lines(words: &[Word]) -> String {
    words
        .iter()
        .map(|word| format!("{:#06x}\t{:#06x}\t{:#010x}\n", word.block(), word.offset(), word.value()))
        .collect()
}

/// Splits a stream after each enable word. Padding between tasks is dropped.
pub fn tasks(words: &[Word]) -> impl Iterator<Item = &[Word]> {
    let pieces = words.split_inclusive(|word| word.block() == ENABLE);
    pieces.filter_map(|piece| Some(&piece[piece.iter().position(|word| word.block() != 0)?..]))
}

/// Splits a stream of register commands into tasks, and writes out in full each that leaves registers out. A core has two
/// sets of registers, which tasks take in turn, so a task inherits those from the task two before it. A task that cannot be
/// read stays as it is.
pub fn completed(words: &[Word]) -> Vec<Vec<Word>> {
    // The last task of each register set. After the swap, the second is that of this task's set.
    let mut recent = [None, None];
    let complete = |words: &[Word]| {
        recent.swap(0, 1);
        let whole = Task::read(words).ok();
        let short = whole.is_none().then(|| Task::read_after(words, recent[1].as_ref()).ok()).flatten();
        let words = short.as_ref().map_or_else(|| words.to_vec(), Task::words);
        recent[1] = whole.or(short);
        words
    };
    tasks(words).map(complete).collect()
}

fn register(chip: Chip, word: Word) -> Option<&'static Register> {
    let map = map_of(chip);
    map.position(word.offset()).filter(|_| word.block() == block_of(word.offset())).map(|index| &map.registers[index])
}

/// The name of the register that a command writes, as `BLOCK.NAME`. A block is a unit of the core, and `PC` the one that
/// fetches the commands. A part that is not known is given in hexadecimal.
fn name(chip: Chip, word: Word) -> String {
    let block = match word.block() {
        0 => return "no-op".into(),
        MARKER => return "marker".into(),
        ENABLE => return "PC.OPERATION_ENABLE".into(),
        PC if word.offset() == NEXT_ADDRESS => return "PC.BASE_ADDRESS".into(),
        PC if word.offset() == NEXT_AMOUNT => return "PC.REGISTER_AMOUNTS".into(),
        CNA => "CNA",
        CORE => "CORE",
        DPU => "DPU",
        DPU_RDMA => "DPU_RDMA",
        other => return format!("{other:#06x}.{:#06x}", word.offset()),
    };
    register(chip, word)
        .map_or_else(|| format!("{block}.{:#06x}", word.offset()), |known| format!("{block}.{}", known.name))
}

/// [`describe_for`] an RK3588.
pub fn describe(word: Word) -> (String, Vec<(&'static str, i64)>) {
    describe_for(Chip::Rk3588, word)
}

/// A word's register, and its fields with their values. Bits that no field names come last, as `OTHER_BITS`.
///
/// A register without named fields has one value for all its bits. That is called `VALUE`, or `NEXT_ADDRESS` for the
/// trailer's link to the next task's program.
pub fn describe_for(chip: Chip, word: Word) -> (String, Vec<(&'static str, i64)>) {
    let fields = register(chip, word).map_or(&[][..], |register| register.fields);
    let mut values: Vec<_> = fields.iter().map(|field| (field.name, field.of(word.value()))).collect();
    let rest = fields.iter().fold(word.value(), |rest, field| rest & !field.mask());
    if fields.is_empty() {
        values.push((if name(chip, word).ends_with("BASE_ADDRESS") { "NEXT_ADDRESS" } else { "VALUE" }, rest.into()));
    } else if rest != 0 {
        values.push(("OTHER_BITS", rest.into()));
    }
    (name(chip, word), values)
}

/// A field that two programs set differently.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The task's index.
    pub task: usize,
    /// The register, as `BLOCK.NAME`.
    pub register: String,
    /// The field's name.
    pub field: &'static str,
    /// The last value that each program writes, if it writes one.
    pub values: [Option<i64>; 2],
}

impl Difference {
    /// Whether it only says where operands or the next task lie, which changes from run to run.
    pub fn is_placement(&self) -> bool {
        self.field.ends_with("_ADDRESS") || self.register == "PC.REGISTER_AMOUNTS"
    }
}

/// Compares two streams of register commands, task by task and field by field. The order of writes is not compared, and
/// words for block 0, which do nothing, are left out.
pub fn diff(left: &[Word], right: &[Word]) -> Vec<Difference> {
    // Key each side's last writes by task, offset, block and entry of a table. `completed` gives a task the registers that
    // it inherits too.
    let sides = [left, right].map(|words| {
        let numbered = completed(words).into_iter().enumerate().flat_map(|(task, words)| {
            // The entries of a table go to one register, and each counts.
            let mut entries = 0..;
            let place = move |word: Word| {
                (
                    (
                        task,
                        word.offset(),
                        word.block(),
                        if word.offset() == LUT_ENTRY.offset { entries.next() } else { None },
                    ),
                    word,
                )
            };
            words.into_iter().filter(|word| word.block() != 0).map(place)
        });
        numbered.collect::<BTreeMap<_, _>>()
    });
    // Compare the fields of each register that either side writes.
    let chip = chip_of(left);
    let mut differences = Vec::new();
    for key in sides.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
        let fields = sides.each_ref().map(|side| side.get(key).map_or(Vec::new(), |&word| describe_for(chip, word).1));
        let mut seen = BTreeSet::new();
        for &(field, _) in fields.iter().flatten().filter(|(field, _)| seen.insert(*field)) {
            let values =
                fields.each_ref().map(|side| side.iter().find(|(name, _)| *name == field).map(|found| found.1));
            if values[0] != values[1] {
                differences.push(Difference {
                    task: key.0,
                    register: name(chip, Word::new(key.2, key.1, 0)),
                    field,
                    values,
                });
            }
        }
    }
    differences
}
