"""Parses the statements of encryption."""

from skipstone.sql.ast_statements import Rekey, RotateKeys, RotateRoot
from skipstone.sql.lexer.tokenizer import TokenReader


def parse_rotate(reader: TokenReader) -> RotateKeys | RotateRoot:
    if reader.accept("ROTATE ROOT KEY"):
        reader.expect("TO")
        if reader.peek().kind != "string":
            reader.fail("'file:PATH' or 'aws-kms:KEY_ID'")
        key = reader.next().value
        reader.finish()
        return RotateRoot(reader.text, key)
    reader.expect("ROTATE KEYS")
    table = reader.name() if reader.accept("FOR") else None
    reader.finish()
    return RotateKeys(reader.text, table)


def parse_rekey(reader: TokenReader) -> Rekey:
    reader.expect("REKEY")
    reader.accept("TABLE")
    table = None if reader.at_end else reader.name()
    reader.finish()
    return Rekey(reader.text, table)
