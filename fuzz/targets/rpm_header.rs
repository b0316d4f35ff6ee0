#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| laminate::fuzzing::rpm_header(input));
