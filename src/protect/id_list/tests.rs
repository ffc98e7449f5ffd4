use proptest::prelude::*;

use super::*;

#[track_caller]
fn assert_lists(export: impl Into<Vec<u8>>, ids: &[&str]) {
    let (list, mut found) = (IdList::parse(export.into()).unwrap(), Vec::new());
    list.for_each(|id| found.push(id.to_owned()));
    assert!(ids.iter().all(|id| found.iter().any(|found| found == id)), "{found:?}");
    assert_eq!(list.count, ids.len());
}

#[track_caller]
fn assert_refused(export: impl Into<Vec<u8>>, cause: &str) {
    let error = IdList::parse(export.into()).err().expect("a refusal");
    assert!(error.contains(cause), "{error}");
}

#[test]
fn exports_are_read_as_their_tools_write_them() {
    for export in [
        "1\n20\n",
        "1\r20\r",
        "\u{feff}1\r\n\r\n \t20\u{a0}",
        " id \n----\n  1\n 20\n(2 rows)\n\n",
        "+----+\n| nr |\n+----+\n|  1 |\n| 20 |\n+----+\n2 rows in set (0.00 sec)\n",
        "┌────┐\n│ nr │\n├────┤\n│  1 │\n│ 20 │\n└────┘\n(2 rows)\n",
        "\"Post ID\"\r\n\"1\"\r\n\" 20 \"\r\n\"\"\r\n",
        "post_id;;\n'1';;\n20;;\n;;\n",
        "1.0\n20.00\n",
        "1|a\n20|b\n",
    ] {
        assert_lists(export, &["1", "20"]);
    }
}

#[test]
fn an_export_that_is_accepted_hides_no_id() {
    for export in [
        "body,id\n\"a\nb\nc\",11\n\"d\ne\nf\ng\",12\n",
        "11\ta\n12\n13\n",
        "a|11\nb|12\n",
        "11 a\nb 12\nc\nd\n",
        "<id>11</id>\n<id>12</id>\n",
        "[11]\n(12)\n",
        "id=11\nid=12\n",
        "[\n  \"11\",\n  12\n]\n",
        "-[ RECORD 1 ]\nid | 11\n-[ RECORD 2 ]\nid | 12\n",
        "*** 1. row ***\nid: 11\n*** 2. row ***\nid: 12\n",
        "=\"11\"\n'12\n",
    ] {
        let mut found = Vec::new();
        IdList::parse(export.into()).unwrap().for_each(|id| found.push(id.to_owned()));
        assert!(found.contains(&"11".into()) && found.contains(&"12".into()), "{found:?}");
    }
}

#[test]
fn utf16_is_read_in_either_byte_order() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_lists(
            "\u{feff}1\r\ncafé\r\n".encode_utf16().flat_map(unit).collect::<Vec<_>>(),
            &["1", "café"],
        );
    }
}

#[test]
fn an_id_keeps_what_is_part_of_it() {
    assert_lists(
        "\"a,b\"\n\"say \"\"hi\"\"\"\nit's\n007\nx;y\n-5",
        &["a,b", "say \"hi\"", "it's", "007", "x;y", "-5"],
    );
    assert_lists("New York\nApollo 11\nSan Jose\n", &["New York", "Apollo 11", "San Jose"]);
    assert_lists("999\n\"1,234\"", &["999", "1234"]);
}

#[test]
fn an_export_with_no_rows_is_refused() {
    for export in
        ["", "\u{feff}\r\n \r\n", " nr \n----\n(0 rows)\n", "id\n", "Empty set (0.00 sec)\n", "\"\"\n"]
    {
        assert_refused(export, "no ids");
    }
}

#[test]
fn an_export_that_would_hide_real_ids_is_refused() {
    for export in
        ["id,title\n1,a\n", "\"1\",\"a\"\n", "1\ta\n2\tb\n", " id | title\n----+---\n  1 | a\n(1 row)\n"]
    {
        assert_refused(export, "several columns");
    }
    assert_refused("All posts\r\n\r\n1,a\r\n2,b\r\n", "line 3 has several columns");
    for export in ["101 alice\n102 bob\n", "101 102 103", "alice  101\n", "[101, 102]"] {
        assert_refused(export, "line 1 has several columns");
    }
    assert_refused("\n{\"id\":101}\n{\"id\":102}\n", "line 2 is JSON");
    assert_refused("[\n  {\n    \"id\": 101\n  }\n]\n", "line 2 is JSON");
    assert_refused("1) \"101\"\n2) \"102\"\n", "line 1 is numbered");
    assert_refused("1\n1.23457E+11\n", "rounded");
    assert_refused(*b"1\ncaf\xe9\n", "line 2 is not UTF-8");
    assert_refused(*b"1\0\n\0", "NUL");
}

proptest! {
    #[test]
    fn no_text_causes_a_panic(export in "[-+|│\"',;.01Eé \r\n]{0,40}") {
        if let Ok(list) = IdList::parse(export.into()) {
            let mut taken = 0;
            list.for_each(|_| taken += 1);
            prop_assert!(taken >= list.count);
        }
    }
}
