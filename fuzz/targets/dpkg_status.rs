#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| laminate::fuzzing::dpkg_status(input));
