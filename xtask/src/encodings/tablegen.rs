//! Reads the `HexagonDep*.td` files of LLVM's Hexagon target.
//!
//! A program writes those files, in a fixed layout and with none of TableGen's computation. So they can be read as text,
//! without `llvm-tblgen` and the rest of LLVM's tree.

use anyhow::{Context, Result, ensure};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::Path;

/// What one bit of an instruction word holds.
#[derive(Clone, Copy)]
pub enum Bit<'a> {
    Ignored,
    Fixed(char),
    /// A bit of the operand with this name.
    Field(&'a str),
}

/// Such as `IntRegs:$Rd32`.
pub struct Operand<'a> {
    /// Its register class, or its type of immediate.
    pub kind: &'a str,
    pub name: &'a str,
}

/// An instruction that has an encoding.
pub struct Instruction<'a> {
    pub name: &'a str,
    /// The outputs, then the inputs.
    pub operands: Vec<Operand<'a>>,
    /// Such as `$Rd32 = abs($Rs32)`.
    pub syntax: &'a str,
    /// The name of its [`Itinerary`].
    pub itinerary: &'a str,
    /// Such as `TypeALU64`.
    pub kind: &'a str,
    /// Such as `UseHVXV68` and `UseHVXQFloat`.
    pub requires: Vec<&'a str>,
    /// Lowest first.
    pub bits: [Bit<'a>; 32],
    properties: HashMap<&'a str, &'a str>,
}

/// The resources that an instruction takes in a packet.
#[derive(Debug)]
pub struct Itinerary<'a> {
    /// The slots that can issue it, as digits.
    pub slots: String,
    /// It takes one unit from each of these lists, which are as LLVM writes them: `CVI_MPY0, CVI_MPY1`.
    pub units: Vec<&'a str>,
}

/// The text of the files.
pub struct Sources {
    instructions: String,
    formats: String,
    itineraries: [String; 2],
}

impl Sources {
    /// Reads LLVM's TableGen files of Hexagon's instructions, of their formats, and of the slots and units that they take.
    /// `dir` is `llvm/lib/Target/Hexagon`.
    pub fn read(dir: &Path) -> Result<Self> {
        let read = |name: &str| {
            let path = dir.join(name);
            let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()));
            // Git on Windows checks LLVM out with CRLF.
            text.map(|text| text.replace('\r', ""))
        };
        Ok(Self {
            instructions: read("HexagonDepInstrInfo.td")?,
            formats: read("HexagonDepInstrFormats.td")?,
            itineraries: [read("HexagonDepIICScalar.td")?, read("HexagonDepIICHVX.td")?],
        })
    }

    /// Parses all of LLVM's Hexagon instructions but the pseudo-instructions, which are other spellings or the compiler's own.
    pub fn instructions(&self) -> Result<Vec<Instruction<'_>>> {
        let formats = HashMap::from_iter(records(&self.formats, "\nclass "));
        let real = records(&self.instructions, "\ndef ").filter(|(_, text)| !text.contains("let isPseudo = 1;"));
        let parse = |(name, text)| {
            Instruction::parse(name, text, &formats).with_context(|| format!("cannot read the instruction {name}"))
        };
        real.map(parse).collect()
    }

    /// Parses the itineraries of one Hexagon version, such as 79, and gives them by name. An itinerary is LLVM's record of the
    /// slots in a packet, and of the units, that some instructions take.
    pub fn itineraries(&self, version: u32) -> Result<HashMap<&str, Itinerary<'_>>> {
        let mut itineraries = HashMap::new();
        for (file, family) in self.itineraries.iter().zip(["Scalar", "HVX"]) {
            let class = format!("Dep{family}ItinV{version}");
            let found = records(file, "\nclass ").find(|(name, _)| *name == class);
            let (_, list) = found.with_context(|| format!("there is no class {class}"))?;
            for (name, text) in records(list, "InstrItinData <") {
                let itinerary = Itinerary::parse(text).with_context(|| format!("cannot read {name} of {class}"))?;
                itineraries.insert(name, itinerary);
            }
        }
        Ok(itineraries)
    }
}

impl<'a> Instruction<'a> {
    /// Parses an instruction's TableGen record. `text` has the operands, the syntax in quotes, `ITINERARY, TYPE>, FORMAT,
    /// Requires<[…]>`, and `let`s in braces. `formats` has the text of each format's record, by its name.
    fn parse(name: &'a str, text: &'a str, formats: &HashMap<&str, &'a str>) -> Result<Self> {
        let (declarations, rest) = text.split_once('"').context("it has no syntax")?;
        let (syntax, rest) = rest.split_once('"').context("its syntax does not end")?;
        let (parents, body) = rest.split_once('{').context("it has no body")?;
        let parent = |prefix: &str| {
            let found = parents.split(is_separator).find(|word| word.starts_with(prefix));
            found.with_context(|| format!("it names no {prefix}…"))
        };

        let declarations = declarations.split([' ', ',', ')']).filter_map(|word| word.split_once(":$"));
        let operands = declarations.map(|(kind, name)| Operand { kind, name }).collect();
        let requires = between(parents, "Requires<[", "]").map_or(Vec::new(), |list| list.split(',').collect());

        // The format's `let`s say which bits hold the operands, and the instruction's own give the bits of the opcode.
        let format = parent("Enc_")?;
        let format = formats.get(format).with_context(|| format!("there is no format {format}"))?;
        let mut bits = [Bit::Ignored; 32];
        let mut properties = HashMap::new();
        for (target, value) in assignments(format).chain(assignments(body)) {
            match between(target, "Inst{", "}") {
                Some(range) => place(&mut bits, range, value).with_context(|| format!("in {target} = {value}"))?,
                None => _ = properties.insert(target, value.trim_matches('"')),
            }
        }
        Ok(Self {
            name,
            operands,
            syntax,
            itinerary: parent("tc_")?,
            kind: parent("Type")?,
            requires,
            bits,
            properties,
        })
    }

    /// What a `let` of its body gives to `name`.
    pub fn property(&self, name: &str) -> Option<&'a str> {
        self.properties.get(name).copied()
    }

    /// Whether a flag, such as `isSolo`, is set.
    pub fn has(&self, flag: &str) -> bool {
        self.property(flag) == Some("1")
    }
}

impl<'a> Itinerary<'a> {
    /// The first `InstrStage<1, [SLOT2, SLOT3]>` has the slots, and the others the units.
    fn parse(text: &'a str) -> Option<Self> {
        let mut stages = text.split("InstrStage<").skip(1).map(|stage| between(stage, "[", "]"));
        let slots = stages.next()??.matches(char::is_numeric).collect();
        Some(Self { slots, units: stages.collect::<Option<_>>()? })
    }
}

/// Records what a `range` such as `13-5` holds in the `bits` of an instruction word, which are lowest first. `value` is a
/// binary number, or part of an operand such as `Ii{8-0}`, of which only the name is kept.
fn place<'a>(bits: &mut [Bit<'a>], range: &str, value: &'a str) -> Result<()> {
    let bits = bit_range(range).and_then(|range| bits.get_mut(range)).context("the range is not one of a word")?;
    if let Some(digits) = value.strip_prefix("0b") {
        ensure!(digits.len() == bits.len(), "the widths differ");
        bits.iter_mut().zip(digits.chars().rev()).for_each(|(bit, digit)| *bit = Bit::Fixed(digit));
    } else {
        let (operand, _) = value.split_once('{').context("the value is neither a number nor an operand's bits")?;
        bits.fill(Bit::Field(operand));
    }
    Ok(())
}

fn bit_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (high, low) = text.split_once('-')?;
    Some(low.parse().ok()?..=high.parse().ok()?)
}

/// The name after each `opening`, and the text from there to the next.
fn records<'a>(text: &'a str, opening: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    text.split(opening).skip(1).filter_map(|record| record.split_once(is_separator))
}

/// Both sides of each `let TARGET = VALUE;`.
fn assignments(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.trim().strip_prefix("let ")?.strip_suffix(';')?.split_once(" = "))
}

fn between<'a>(text: &'a str, opening: &str, closing: &str) -> Option<&'a str> {
    Some(text.split_once(opening)?.1.split_once(closing)?.0)
}

/// Whether it cannot be part of a name.
pub fn is_separator(character: char) -> bool {
    !character.is_ascii_alphanumeric() && character != '_'
}
