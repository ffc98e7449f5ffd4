use bytes::BytesMut;
use proptest::{collection::vec, prelude::*};
use redis_protocol::resp2::{
    encode::encode as oracle_encode,
    types::{OwnedFrame, Resp2Frame},
};

use super::*;

type Scanned = (Vec<Vec<Vec<u8>>>, Option<ProtocolError>);

fn scan_in_pieces(bytes: &[u8], piece: usize, limits: Limits) -> Scanned {
    let (mut scanner, mut input, mut commands) = (RequestScanner::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        input.extend_from_slice(piece);
        loop {
            match scanner.next(&mut input, limits) {
                Ok(Some(request)) => commands.push(request.args_from(0).map(<[u8]>::to_vec).collect()),
                Ok(None) => break,
                Err(error) => return (commands, Some(error)),
            }
        }
    }
    (commands, None)
}

fn refusal(bytes: &[u8], limits: Limits) -> String {
    scan_in_pieces(bytes, 4096, limits).1.map(|error| error.to_string()).unwrap_or_default()
}

fn frames() -> impl Strategy<Value = OwnedFrame> {
    let scalar = prop_oneof![
        Just(OwnedFrame::Null),
        any::<i64>().prop_map(OwnedFrame::Integer),
        vec(any::<u8>(), 0..40).prop_map(OwnedFrame::BulkString),
        "[a-z ]{0,9}".prop_map(OwnedFrame::Error),
    ];
    scalar.prop_recursive(4, 40, 5, |inner| vec(inner, 0..5).prop_map(OwnedFrame::Array))
}

fn near_resp() -> impl Strategy<Value = Vec<u8>> {
    let tokens = [
        "*",
        "$",
        "%",
        "|",
        "0",
        "1",
        "2",
        "-1",
        "\r\n",
        "\r",
        "\n",
        "a",
        " ",
        "\"",
        "'",
        "\\x",
        "999999999",
    ];
    vec(proptest::sample::select(tokens.to_vec()), 0..30).prop_map(|tokens| tokens.concat().into_bytes())
}

proptest! {
    #[test]
    fn commands_survive_any_split(commands in vec(vec(vec(any::<u8>(), 0..20), 1..8), 0..5), piece in 1..30_usize) {
        let mut bytes = Vec::new();
        for command in &commands {
            bytes.extend_from_slice(Request::new(&command[0], &command[1..]).bytes());
        }
        prop_assert_eq!(scan_in_pieces(&bytes, piece, Limits::AfterAuth), (commands, None));
    }

    #[test]
    fn junk_scans_the_same_however_it_is_split(bytes in near_resp(), piece in 1..9_usize) {
        prop_assert_eq!(scan_in_pieces(&bytes, piece, Limits::AfterAuth), scan_in_pieces(&bytes, 999, Limits::AfterAuth));
        if let Ok(Some(size)) = ReplyScanner::default().scan(&bytes, 1) {
            prop_assert!(size <= bytes.len());
        }
    }

    #[test]
    fn replies_end_where_the_oracle_ends_them(frame in frames()) {
        let mut bytes = vec![0; frame.encode_len(false)];
        let size = oracle_encode(&mut bytes, &frame, false).unwrap();
        let mut scanner = ReplyScanner::default();
        for partial in 0..size {
            prop_assert_eq!(scanner.scan(&bytes[..partial], 1), Ok(None));
        }
        bytes.extend_from_slice(reply::OK);
        prop_assert_eq!(scanner.scan(&bytes, 1), Ok(Some(size)));
    }

    #[test]
    fn integers_round_trip(value: i64) {
        prop_assert_eq!(integer(value.to_string().as_bytes()), Some(value));
    }
}

#[test]
fn integers_are_as_strict_as_redis() {
    for text in ["", "-", "+1", "01", "-0", " 1", "1 ", "9223372036854775808"] {
        assert_eq!(integer(text.as_bytes()), None, "{text:?}");
    }
}

#[test]
fn deep_nesting_needs_no_stack() {
    let bytes = ["%1\r\n+k\r\n".repeat(100_000), "|1\r\n+a\r\n#t\r\n_\r\n".into()].concat();
    assert_eq!(ReplyScanner::default().scan(bytes.as_bytes(), 1), Ok(Some(bytes.len())));
}

#[test]
fn inline_quoting_follows_redis() {
    let (commands, error) =
        scan_in_pieces(b"\r\n*0\r\nset \"a\\x41\\n\" 'it\\'s' b\"c d\"\r\n", 3, Limits::AfterAuth);
    assert_eq!(commands, [["set", "aA\n", "it's", "bc d"].map(str::as_bytes)]);
    assert_eq!(error, None);
}

#[test]
fn a_wrong_terminator_is_not_relayed() {
    let mut input = BytesMut::from(&b"*1\rx$4\r\nPINGxx"[..]);
    let request = RequestScanner::default().next(&mut input, Limits::AfterAuth).unwrap().unwrap();
    assert_eq!(request.bytes(), b"*1\r\n$4\r\nPING\r\n");
}

#[test]
fn limits_are_enforced_on_the_declared_length() {
    assert!(refusal(b"*11\r\n", Limits::BeforeAuth).ends_with("unauthenticated multibulk length"));
    assert!(refusal(b"*1\r\n$16385\r\n", Limits::BeforeAuth).ends_with("unauthenticated bulk length"));
    assert!(refusal(b"*1\r\n$536870913\r\n", Limits::AfterAuth).ends_with("invalid bulk length"));
    assert!(refusal(&[b'a'; 70_000], Limits::AfterAuth).ends_with("too big inline request"));
    assert_eq!(refusal(b"*2000000000\r\n$536870912\r\n", Limits::AfterAuth), "");
}
