import java.math.BigDecimal;
import java.sql.*;
import java.util.*;

/** Uses a lake through PostgreSQL's JDBC driver, and prints what it finds. */
class Metadata {
  static void print(String title, ResultSet rows, String... columns) throws SQLException {
    List<String> found = new ArrayList<>();
    while (rows.next()) {
      List<String> values = new ArrayList<>();
      for (String column : columns) values.add(String.valueOf(rows.getObject(column)));
      found.add(String.join(" ", values));
    }
    System.out.println(title + ": " + String.join(", ", found));
  }

  public static void main(String[] arguments) throws SQLException {
    try (Connection db = DriverManager.getConnection(arguments[0], arguments[1], arguments[2])) {
      DatabaseMetaData about = db.getMetaData();
      String[] kinds = {"TABLE", "VIEW", "MATERIALIZED VIEW"};
      print("catalogs", about.getCatalogs(), "TABLE_CAT");
      print("schemas", about.getSchemas(), "TABLE_SCHEM");
      print("tables", about.getTables(null, "main", "%", kinds), "TABLE_NAME", "REMARKS");
      print("columns", about.getColumns(null, "main", "orders", "%"), "COLUMN_NAME", "TYPE_NAME",
          "DECIMAL_DIGITS", "IS_NULLABLE");
      print("key", about.getPrimaryKeys(null, "main", "orders"), "COLUMN_NAME");
      print("parents", about.getImportedKeys(null, "main", "orders"), "FKCOLUMN_NAME", "PKTABLE_NAME");
      print("indexes", about.getIndexInfo(null, "main", "orders", false, true), "INDEX_NAME",
          "COLUMN_NAME", "ASC_OR_DESC");
      print("functions", about.getFunctions(null, "main", "%"), "FUNCTION_NAME");
      System.out.println("types: " + (about.getTypeInfo().next() && !about.getSQLKeywords().isEmpty()));

      db.setAutoCommit(false);
      PreparedStatement insert = db.prepareStatement("INSERT INTO orders VALUES (?, 1, ?, ?, NULL)");
      for (int id = 1; id <= 20; id++) {
        insert.setLong(1, id);
        insert.setBigDecimal(2, BigDecimal.valueOf(id, 2));
        insert.setTimestamp(3, Timestamp.valueOf("2024-05-06 07:08:09.123456"));
        insert.addBatch();
      }
      insert.executeBatch();
      db.commit();
      db.createStatement().executeUpdate("DELETE FROM orders");
      db.rollback();
      PreparedStatement query = db.prepareStatement("FROM orders WHERE id >= ? ORDER BY id");
      query.setFetchSize(1);
      for (int run = 0; run < 7; run++) {  // the later runs are binary
        query.setInt(1, 19);
        print("rows", query.executeQuery(), "id", "total", "placed");
      }
      ResultSetMetaData columns = query.getMetaData();
      System.out.println("result: " + columns.getColumnTypeName(3) + " " + columns.getScale(3)
          + " " + db.getSchema() + " " + db.getTransactionIsolation() + " " + db.isValid(5));
    }
  }
}
