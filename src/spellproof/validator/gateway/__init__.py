"""The network behind the API: links to miners, and the replies that cross them."""
