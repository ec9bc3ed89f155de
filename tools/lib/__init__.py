"""The code behind the commands in tools/, and the helpers that those commands share with the tests."""
