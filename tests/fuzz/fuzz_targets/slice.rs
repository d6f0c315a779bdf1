#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [dtype, rank, a, b, c, d, offset, length, index @ ..] = input else { return };
    let dtype = ["F4", "F6_E2M3", "U8", "BF16", "F64"][usize::from(dtype % 5)];
    let shape = [a, b, c, d].map(|size| u64::from(size % 9));
    let (shape, index) = (&shape[..usize::from(rank % 5)], String::from_utf8_lossy(index));
    safetfs::oracles::slice(dtype, shape, &index, (*offset).into(), (*length).into());
});
