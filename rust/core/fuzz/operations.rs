//! The model test, with operations that coverage guides: `make fuzz`.
#![no_main]

#[path = "../tests/support/mod.rs"]
mod support;

use support::Kind;
use support::model::{self, CAPACITY, Op};

/// From one byte to 32 MiB, with as many small sizes as large ones.
fn size(mantissa: u8, exponent: u8) -> usize {
    (usize::from(mantissa) << (exponent % 18)) + usize::from(mantissa == 0 || exponent >= 128)
}

fn op(&[code, a, b, c]: &[u8; 4]) -> Op {
    let stream = u64::from(c % 5);
    match code % 20 {
        0..3 => Op::Alloc(size(a, b), stream, c >= 224),
        3..7 => Op::Release(a, b),
        7 => Op::Use(a, (b < 200).then_some(stream)),
        8 => Op::Crowd(a),
        9 => Op::Quick(a < 128),
        10 => Op::Export(a, b < 128),
        11 => Op::Resize(c, size(a, b)),
        12 => Op::Lock(a),
        13 => Op::Unlock(a),
        14 if a < 128 => Op::Collect,
        14 => Op::Reset,
        15 if b < 128 => Op::Squeeze(usize::from(a) << 15),
        15 => Op::Limit((a != 0).then_some(CAPACITY / 256 * usize::from(a))),
        16 => Op::MaxBytes(CAPACITY / 128 * usize::from(a)),
        17 => Op::MaxBuffers(usize::from(a % 8)),
        18 => Op::Step(size(a, b % 12)),
        _ => Op::Faults(a.into(), b < 128),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [choices, rest @ ..] = bytes {
        let kind = [Kind::Host, Kind::Pinned, Kind::Gpu, Kind::Gpu][usize::from(choices % 4)];
        let [paging, debug, with_faults] = [4, 8, 16].map(|bit| choices & bit != 0);
        model::run(kind, paging, debug, with_faults, rest.as_chunks().0.iter().map(op).collect());
    }
});
