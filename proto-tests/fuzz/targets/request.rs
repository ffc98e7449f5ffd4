//! Any bytes give the same commands however they are split, and what is relayed is well-formed.

#![no_main]

use bytes::BytesMut;
use libfuzzer_sys::fuzz_target;
use snowshed_fuzz::resp::{Limits, ProtocolError, RequestScanner};

fn scan(bytes: &[u8], piece: usize, limits: Limits) -> (Vec<Vec<u8>>, Option<ProtocolError>) {
    let (mut scanner, mut input, mut frames) = (RequestScanner::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        input.extend_from_slice(piece);
        while let Some(scanned) = scanner.next(&mut input, limits).transpose() {
            let Ok(request) = scanned else { return (frames, scanned.err()) };
            let mut frame = format!("*{}\r\n", request.arity()).into_bytes();
            for argument in request.args_from(0) {
                frame.extend([format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
            }
            assert_eq!(request.bytes(), frame);
            frames.push(frame);
        }
    }
    (frames, None)
}

fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let limits = if choice & 1 == 0 { Limits::AfterAuth } else { Limits::BeforeAuth };
    assert_eq!(scan(bytes, usize::from(choice / 2) + 1, limits), scan(bytes, usize::MAX, limits));
});
