#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| laminate::fuzzing::words(input));
