"""The built-in rules. Importing `loading` puts them in force."""
