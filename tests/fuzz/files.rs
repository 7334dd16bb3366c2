//! Device lists, ELF files, register dumps and checkpoints.

use super::{Input, search, spoil_text, spoil_word};
use crate::support::checkpoint;
use hexrock_audit::{self as audit, Flow, Image};
use hexrock_models::{Base, Checkpoint, to_gguf};
use object::{Object, ObjectSection};
use rknpu_host::regcmd::{self, Form, Matmul, Program, Word};
use rknpu_host::{Banks, Options, Precision};
use rknpu_sim::{Board, Config};
use std::sync::Arc;

#[test]
fn device_lists() {
    const LISTS: [&str; 5] = ["3", "HTP0,HTP1", "HTP0:0,HTP1:2", "HTP0[0-1],HTP1[2,3]", "HTP0[0-1:0], HTP1[0-1:1]"];
    search(20_000, |input, _| {
        let list = input.start().choice(LISTS).unwrap();
        let parsed = ggml_hexagon::Devices::parse(&String::from_utf8_lossy(&input.spoil(list.as_bytes(), spoil_text)));
        parsed.inspect(|devices| assert!((1..=256).contains(&devices.npus()))).is_ok()
    });
}

/// Spoils a few words of an ELF file, as often in each small section as in each large one.
fn spoil_elf(input: &Input, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let file = object::File::parse(&*bytes).unwrap();
    let sections = file.sections().filter_map(|section| section.file_range()).filter(|range| range.1 >= 4);
    let mut regions = Vec::from_iter(sections.map(|(start, len)| start as usize..(start + len) as usize - 3));
    // The file's header, and the section headers at its end.
    regions.extend([0..60, 0..60, bytes.len() - 800..bytes.len() - 3, bytes.len() - 800..bytes.len() - 3]);
    for mut random in input.mutations() {
        for _ in 0..1 << random.u8(0..7) {
            let region = random.choice(&regions).unwrap().clone();
            let word = bytes[random.usize(region) & !3..].first_chunk_mut().unwrap();
            *word = spoil_word(&mut random, u32::from_le_bytes(*word)).to_le_bytes();
        }
    }
    bytes
}

#[test]
fn dsp_libraries() {
    let library = htp_libs::LIBRARIES.last().unwrap().bytes;
    search(50, |input, _| {
        let audit = |image: Image| {
            image.functions.iter().for_each(|code| drop(audit::findings(&image, code, &Flow::of(&image, code))))
        };
        Image::parse(&spoil_elf(input, library)).map(audit).is_ok()
    });
}

#[test]
fn programs() {
    let program = std::fs::read("/bin/sh").unwrap();
    search(1000, |input, _| hexrock::program::examine(&spoil_elf(input, &program)).is_some());
}

/// A dump that is taken is also sent to the simulated NPU, where it must give the right result.
#[test]
fn register_dumps() {
    let board = Arc::new(Board::new(Config::vendor()));
    let device = rknpu_on_sim::open(&board, &Options::default()).unwrap();
    let dump = |(precision, form)| {
        let mut product = Matmul::new(precision, 8, 64, 64);
        product.form = Option::unwrap_or(form, product.form);
        product.program(false).unwrap()
    };
    let dumps =
        [(Precision::Fp16, None), (Precision::Int8, Some(Form::Fold)), (Precision::Int4, Some(Form::Cube))].map(dump);
    search(1500, |input, _| {
        let mut start = input.start();
        let good = start.choice(&dumps).unwrap();
        let mut words = good.repeat(start.usize(1..3));
        let text = if start.bool() {
            input.spoil(regcmd::format(&words).as_bytes(), spoil_text)
        } else {
            for mut random in input.mutations() {
                let word = random.choice(&mut words).unwrap();
                *word = Word::new(word.block(), word.offset(), spoil_word(&mut random, word.value()));
            }
            regcmd::format(&words).into()
        };
        let Ok(words) = regcmd::parse(&String::from_utf8_lossy(&text)) else { return false };
        words.iter().for_each(|&word| drop(regcmd::describe(word)));
        regcmd::diff(good, &words);
        regcmd::completed(&words).iter().all(|task| {
            let replay = Program::read(task).and_then(|_| device.replay(task, 0, Banks::Enforce));
            replay.inspect(|replay| assert_eq!(replay.mismatches, 0, "{}", replay.program)).is_ok()
        })
    });
}

#[test]
fn checkpoints() {
    let bases = [(Base::Smollm2, checkpoint::llama()), (Base::Gpt2, checkpoint::gpt2())];
    search(400, |input, _| {
        let random = &mut input.start();
        let (base, good) = random.choice(&bases).unwrap();
        let mut files = Vec::from_iter(good.iter().map(|(_, bytes)| &bytes[..]));
        let chosen = random.choice([0, 0, 1, 2, 3, 3, 3]).unwrap();
        let spoilt = if chosen < 3 {
            input.spoil(files[chosen], spoil_text)
        } else {
            // The weights' file is the length of a JSON header, that header, and the data.
            let (length, rest) = files[chosen].split_first_chunk().unwrap();
            let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
            let header = input.spoil(header, spoil_text);
            let length =
                if random.u8(0..8) == 0 { spoil_word(random, header.len() as u32) } else { header.len() as u32 };
            [&u64::from(length).to_le_bytes(), &header[..], data].concat()
        };
        files[chosen] = &spoilt;
        let checkpoint =
            Checkpoint { config: files[0], tokeniser: files[1], tokeniser_config: files[2], weights: files[3] };
        to_gguf(*base, checkpoint, std::io::sink()).is_ok()
    });
}
