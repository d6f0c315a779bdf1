//! Generators, and the property tests that feed them to the oracles.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{Dtype, oracles};

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub(crate) fn any_dtype() -> impl Strategy<Value = Dtype> {
    proptest::sample::select(Dtype::ALL)
}

/// A file as the safetensors crate writes it.
pub(crate) fn any_file() -> impl Strategy<Value = Vec<u8>> {
    let tensor = (any_dtype(), proptest::collection::vec(0_usize..5, 0..4));
    let tensors = proptest::collection::btree_map("[ab/\"\\\\\\né.]{0,4}", tensor, 0..6);
    let metadata =
        proptest::option::of(proptest::collection::hash_map("\\PC{0,3}", ".{0,5}", 1..2));
    (tensors, metadata).prop_map(|(tensors, metadata)| {
        let data: Vec<u8> = (0..=255).cycle().take(1024).collect();
        let views = tensors.into_iter().zip(0..).filter_map(|((name, (dtype, shape)), start)| {
            let length = dtype.bytes_of(shape.iter().product::<usize>() as u64)? as usize;
            let dtype = serde_json::from_value(dtype.name().into()).unwrap();
            let bytes = &data[start..][..length];
            Some((name, safetensors::tensor::TensorView::new(dtype, shape, bytes).unwrap()))
        });
        safetensors::serialize(views, metadata).unwrap()
    })
}

fn any_index(reach: i64) -> impl Strategy<Value = String> {
    let bound = move || {
        proptest::option::of(-reach..reach).prop_map(|b| b.map_or(String::new(), |b| b.to_string()))
    };
    let step = proptest::sample::select(&[
        "",
        "",
        "1",
        "2",
        "3",
        "-1",
        "-2",
        "40",
        "99999999999999999999",
    ]);
    let item = prop_oneof![
        2 => Just(":".to_owned()),
        1 => Just("...".to_owned()),
        1 => (-3_i64..3).prop_map(|at| at.to_string()),
        6 => (bound(), bound(), step).prop_map(|(start, stop, step)| format!("{start}:{stop}:{step}")),
    ];
    proptest::collection::vec(item, 1..4).prop_map(|items| items.join(","))
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn headers_agree_with_the_crate(file in any_file()) {
        crate::container::safetensors::read(&crate::tensor::content::bytes(&*file), "").unwrap();
        oracles::header(&file);
    }

    #[test]
    fn damaged_headers_agree_with_the_crate(
        mut file in any_file(),
        at: prop::sample::Index,
        byte in proptest::sample::select(b"0123456789 \0\"{}[],:f-.e\xFF".to_vec()),
        change in -2_isize..3,
    ) {
        *at.get_mut(&mut file) = byte;
        file.resize(file.len().saturating_add_signed(change / 2), 0);
        oracles::header(&file);
    }

    #[test]
    fn small_slices_match_a_listing(
        dtype in any_dtype(),
        shape in proptest::collection::vec(prop_oneof![1 => Just(0), 20 => 1_u64..9], 0..5),
        index in any_index(10),
        offset: u64,
        length: u64,
    ) {
        oracles::slice(dtype.name(), &shape, &index, offset, length);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Large enough for several covering blocks, and for gaps that are skipped.
    #[test]
    fn large_slices_match_a_listing(
        shape in proptest::sample::select(vec![vec![60, 3000], vec![3, 70_000], vec![9, 50, 400]]),
        index in any_index(70),
        offset: u64,
        length: u64,
    ) {
        oracles::slice("F32", &shape, &index, offset, length);
    }
}
