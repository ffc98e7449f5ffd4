use super::*;

fn command(line: &str) -> Command {
    let words: Vec<_> = line.split(' ').collect();
    let request = Request::new(words[0].as_bytes(), &words[1..]);
    if words[0] == "MSETEX" {
        Command::with_spec(request, Learned::MSETEX.spec)
    } else {
        Command::new(request)
    }
}

#[test]
fn keys_are_found_wherever_a_command_keeps_them() {
    for (line, keys) in [
        ("gEt a", "a"),
        ("GET", ""),
        ("MSET a 1 b 2", "a b"),
        ("MSETEX 2 a 1 b 2 EX 5", "a b"),
        ("MSETEX 2 a 1 b", ""),
        ("BLPOP a b 0", "a b"),
        ("EVAL body 2 a b c", "a b"),
        ("EVAL body 9 a", ""),
        ("EVAL body -1 a", ""),
        ("ZUNIONSTORE d 2 a b WEIGHTS 1 2", "d a b"),
        ("SORT a LIMIT 0 1 STORE d", "a d"),
        ("XREADGROUP GROUP streams me STREAMS a b > >", "a b"),
        ("MIGRATE host 1  0 5 KEYS a b", "a b"),
        ("OBJECT ENCODING a", "a"),
        ("OBJECT HELP", ""),
    ] {
        assert_eq!(command(line).keys().collect::<Vec<_>>().join(&b' '), keys.as_bytes(), "{line}");
    }
}

#[test]
fn fields_follow_the_options_of_hgetex_and_hsetex() {
    for (line, fields) in [
        ("HGETEX k FIELDS 2 a b", "a b"),
        ("hgetex k px 5 fields 1 a", "a"),
        ("HGETEX k PERSIST FIELDS 1 a", "a"),
        ("HSETEX k EX 5 FIELDS 2 a 1 b 2", "a b"),
        ("HGETEX k EX 0 FIELDS 1 a", ""),
        ("HGETEX k EXAT 5 FIELDS 1 a", ""),
        ("HGETEX k FIELDS 2 a", ""),
        ("HSETEX k FNX FIELDS 1 a 1", ""),
        ("HGETEX", ""),
    ] {
        let command = command(line);
        assert_eq!(command.fields().collect::<Vec<_>>().join(&b' '), fields.as_bytes(), "{line}");
        assert_eq!(command.class == Class::Typed, fields.is_empty(), "{line}");
    }
}

#[test]
fn a_script_writes_unless_its_first_line_says_otherwise() {
    let writes = |script: &str| Command::new(Request::new(b"EVAL", &[script, "0"])).writes;
    assert!(!writes("#!lua flags=no-writes\nreturn 1") && !writes("#!lua flags=allow-stale,no-writes\r\n"));
    assert!(
        writes("#!lua\n-- flags=no-writes")
            && writes("-- flags=no-writes")
            && writes("#!lua flags=allow-oom\n")
    );
}

#[test]
fn a_stream_read_blocks_only_when_asked_to() {
    assert_eq!(command("XREAD STREAMS a 0").class, Class::Typed);
    assert_eq!(command("XREAD block 0 STREAMS a 0").class, Class::Blocking);
}

#[test]
fn only_commands_that_take_the_same_values_are_a_family() {
    let alike = |a, b| command(a).family().is_some() && command(a).family() == command(b).family();
    assert!(alike("HSET k f v", "hget k f") && alike("RPUSH k v", "LPOP k") && alike("INCR k", "DECRBY k 2"));
    assert!(!alike("INCR k", "INCRBYFLOAT k 1") && !alike("LPOP k", "HDEL k f"));
    assert!(!alike("SADD k v", "SUNIONSTORE k j") && !alike("APPEND k v", "APPEND k v"));
}

#[test]
fn a_write_to_another_database_is_noticed() {
    assert_eq!(command("MOVE a 2").destination(), Some((2, &b"a"[..])));
    assert_eq!(command("COPY a b REPLACE db 3").destination(), Some((3, &b"b"[..])));
    for line in ["COPY a db REPLACE", "COPY a b DB", "MOVE a -1", "MOVE a", "RENAME a 2"] {
        assert_eq!(command(line).destination(), None, "{line}");
    }
}

#[test]
fn a_table_name_is_not_a_command() {
    assert_eq!(command("client|setname a").class, Class::Unknown);
}

#[test]
fn only_an_ordinary_ttl_is_ours_to_move() {
    let expiry = |line| Set::parse(SetForm::Set, &command(line).request).map(|set| set.expiry);
    assert_eq!(expiry("SET k v ex 2"), Some(Expiry::AfterMs(2000)));
    for line in ["SET k v EX 0", "SET k v EX soon", "SET k v PX 9223372036854775807", "SET k v EXAT -5"] {
        assert_eq!(expiry(line), Some(Expiry::Verbatim), "{line}");
    }
    for line in ["SET k v EX", "SET k v EX 1 PX 1", "SET k v NX XX", "SET k v IFEQ w"] {
        assert_eq!(expiry(line), None, "{line}");
    }
}

#[test]
fn a_command_says_what_it_does_to_its_keys() {
    for (effect, lines) in [
        (Some(KeyEffect::Lookup), "GET k; MGET k j; GETEX k EX 5"),
        (Some(KeyEffect::Store), "SETEX k 5 v; MSET k v; MSETEX 1 k v EX 5"),
        (Some(KeyEffect::Add), "SETNX k v; MSETNX k v; MSETEX 1 k v NX"),
        (
            Some(KeyEffect::Delete),
            "DEL k; GETDEL k; EXPIRE k 0; EXPIREAT k 9; PEXPIREAT k 9000; DELEX k; DELIFEQ k v",
        ),
        (
            Some(KeyEffect::Unknown),
            "EVAL body 1 k; FCALL f 1 k; GETSET k v; SET k v XX; APPEND k v; EXPIRE k 0 NX",
        ),
        (None, "TTL k; EXPIRE k 5; EXPIREAT k 10; PERSIST k; EVAL_RO body 1 k; EVAL body 0; PING"),
    ] {
        lines.split("; ").for_each(|line| assert_eq!(command(line).effect(|| 9000), effect, "{line}"));
    }
}
