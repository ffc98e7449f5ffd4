//! A reply ends at the same byte however it arrives, and looking inside one never panics.

#![no_main]

use libfuzzer_sys::fuzz_target;
use snowshed_fuzz::resp::{ReplyScanner, reply};

fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let (frames, piece) = (u32::from(choice % 4) + 1, usize::from(choice / 4) + 1);

    let whole = ReplyScanner::default().scan(bytes, frames);
    let mut scanner = ReplyScanner::default();
    let arrivals = (0..bytes.len()).step_by(piece).chain([bytes.len()]);
    let in_pieces = arrivals.map(|end| scanner.scan(&bytes[..end], frames)).find(|found| *found != Ok(None));
    assert_eq!(in_pieces.unwrap_or(Ok(None)), whole);

    let Ok(Some(size)) = whole else { return };
    let found: Vec<_> = reply::Frames(&bytes[..size]).collect();
    assert_eq!((found.len(), found.concat().len()), (frames as usize, size));
    for frame in found {
        if let Some(elements) = reply::elements(frame) {
            assert_eq!(elements.map(<[u8]>::len).sum::<usize>(), elements.0.len());
        }
        if frame[0] == b'$' {
            assert_eq!(reply::bulk(frame).is_none(), reply::is_nil(frame));
        }
        std::hint::black_box((reply::integer(frame), reply::field(frame, "a")));
    }
});
