"""Fetches a page with the checks that are the default from Python 3.13 on."""

import ssl
import urllib.request

context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
context.hostname_checks_common_name = False
with urllib.request.urlopen("https://web.test/hello", context=context) as response:
    print(response.read().decode(), end="")
