#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    safetfs::oracles::header(input);
    // A mutation seldom keeps the length right, so also frame the input as header, NUL, data.
    let length = input.iter().position(|&byte| byte == 0).unwrap_or(input.len());
    let data = input.get(length + 1..).unwrap_or_default();
    safetfs::oracles::header(&[&(length as u64).to_le_bytes(), &input[..length], data].concat());
});
